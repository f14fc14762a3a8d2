"""Where transformers 5 keeps each family's experts in memory, which the files do not say.

`tests/interop/test_peft.py` compares the rows with transformers and PEFT.
"""

import dataclasses
import re

from jax_sgmm.interop.loading.families import FAMILIES
from jax_sgmm.interop.loading.load import FoundLayer


@dataclasses.dataclass(frozen=True)
class Module:
    """The module `<layers>.<layer>.<block>.experts`. None stands for the name in the files."""

    layers: str | None = None
    block: str | None = None
    # Whether gate and up alternate in `gate_up_proj`.
    interleaved: bool = False
    # Whether the stacks are `[G, K, N]` and do not tell PEFT so. It then takes K for N.
    transposed: bool = False
    # Whether PEFT 0.22 renames the adapters as it loads them, and then runs without them.
    lost_by_peft: bool = False


_TEXT, _MULTIMODAL = "model.layers", "model.language_model.layers"
# The families that differ from `Module()`. Those with None have no such module.
_ROWS = {
    "kimi_linear minimax minimax_m2 mixtral phimoe": Module(block="mlp"),
    """
    deepseek_v4 inkling2_loop_text inkling2_text inkling_text minimax_m3_vl_text qwen3_5_moe_text
    qwen4_exp_text qwen4_moe_text
    """: Module(_TEXT, "mlp"),
    """
    aria dots3_note hy_v4_vl inkling2 inkling2_loop inkling_mm_model kimi_k25 minimax_m3_vl
    qwen3_omni_moe_thinker step3p7
    """: Module(_MULTIMODAL, "mlp"),
    "deepseek_ocr2 mistral_large4 mistral_large4_text unlimited_ocr": Module(lost_by_peft=True),
    "nemotron_h": Module(_TEXT),
    "gpt_oss": Module(interleaved=True),
    "llama4 llama4_text": Module(transposed=True),
    """
    bailing_moe dbrx deepseek diffusion_gemma diffusion_gemma_text ernie4_5_vl_moe
    ernie4_5_vl_moe_text gpt_oss_puzzle kimi_k2 step3p5 switch_transformers
    """: None,
}
MODULES: dict[str, Module | None] = dict.fromkeys(FAMILIES, Module())
MODULES |= {name: module for names, module in _ROWS.items() for name in names.split()}


def module_name(module: Module, found: FoundLayer) -> str:
    """The module's name in the class that `config.json` states."""
    layer = found.config.layer
    layers, _, block = found.block.name.partition(f".{layer}.")
    if module.layers:
        # A class such as `Step3p7Model` is what those with a head hold as `model`.
        classes = str((found.checkpoint.config or {}).get("architectures"))
        layers = module.layers.removeprefix("model." if re.search(r"Model\b", classes) else "")
    block = f"{module.block}." if module.block else block
    return f"{layers}.{layer}.{block}experts"
