"""`save_adapters` and `load_adapters`, which write and read the LoRA folders of PEFT.

PEFT adapts a model as it is in memory. In transformers 5 a layer's experts are one module with the
stacks `gate_up_proj` and `down_proj`. In transformers 4, and in most models that ship their own
code, each projection of each expert is a `torch.nn.Linear`.

factors.py    an adapter's two factors: joining gate and up, and the layout of PEFT's tensors
modules.py    the table of where transformers keeps each family's experts
config.py     what `adapter_config.json` says
save.py       `save_adapters`
load.py       `load_adapters`
"""
