"""`load_experts`, in steps: the files, the tensors' names, their form, and the config."""
