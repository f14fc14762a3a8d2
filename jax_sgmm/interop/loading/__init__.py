"""`load_experts` and the reader of `MoE.from_pretrained`, in steps.

files.py          which files make the model, and where a tensor's bytes lie in them
names.py          which tensors are a layer's experts, and which projection each belongs to
config.py         the part of `config.json` that describes those experts
families.py       the table of what each `model_type` computes, which its config does not say
activation.py     the activation, from the family and the config
quantization.py   what `quantization_config` says beyond the tensors' dtypes
forms.py          from a projection's tensors to its weight
validation.py     whether the tensors are complete, and have the shapes that the config states
load.py           runs these steps, and places the arrays on devices

routers.py        the table of each `model_type`'s router and shared expert
routing.py        the options of `route`, from that table and the config
block.py          reads the router and the shared expert along with the routed experts
"""
