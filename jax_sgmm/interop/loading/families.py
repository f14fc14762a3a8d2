"""How each known family of models stores and computes its experts.

A config does not say what its model computes: `openai/privacy-filter` states `hidden_act: silu`
and clamps as gpt-oss does. So each row here comes from the model's code. Add a row only after
reading that code; `tests/interop/test_transformers.py` compares the rows with transformers.
A family whose experts have other names in memory than in its files also needs a row in
`adapters/modules.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from jax_sgmm.interop.loading.config import Config
from jax_sgmm.interop.loading.names import Projection

Formula = Literal[
    "plain",  # f(gate) * up, or f(up) without a gate, where the config names f
    "gpt_oss",  # `ClampedSwiGLU` with gpt-oss's slope and offset
    "clamped_before",  # SwiGLU of the clamped gate and up
    "clamped_after",  # `SwiGLUClampedAfter`, with a limit for each layer
    "softcapped",  # `SoftcappedSwiGLU`
    "stated",  # whichever of the first three the config's keys call for
]


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """What a family's code knows and its config does not. The defaults are Qwen3-MoE's."""

    # The keys that state an expert's width. The first one that the config has counts.
    width_keys: tuple[str, ...] = ("moe_intermediate_size",)
    # The key that names the activation, or None if the code always takes the default.
    activation_key: str | None = "hidden_act"
    default_activation: str = "silu"
    formula: Formula = "plain"
    # Whether the experts have a gate projection, or None if only the tensors can tell.
    gated: bool | None = True
    # Names of projections that only this family uses, or that mean something else in it.
    names: Mapping[str, Projection] = dataclasses.field(default_factory=dict)
    # Whether each projection is one matrix `[G * I, H]`, as in DBRX.
    flattened: bool = False
    always_biased: bool = False
    # Whether the router's weight multiplies an expert's input, and not its output.
    gates_on_input: bool = False
    # The default of `zero_expert_num`, the number of experts that return their input.
    identity_experts: int = 0
    # Whether the text config's own `model_type` chooses the language model.
    wraps_any_model: bool = False
    # Why `Experts` cannot give this family's result, if it cannot.
    refusal: str | None = None


_PLAIN = Family()
_MIXTRAL = Family(width_keys=("intermediate_size",))
_EITHER_WIDTH = ("moe_intermediate_size", "intermediate_size")
_CLAMPED_AS_GPT_OSS = dataclasses.replace(_MIXTRAL, activation_key=None, formula="gpt_oss")
_INKLING_NAMES: dict[str, Projection] = {"w13": "interleaved"}

# Each row has the model types, separated by spaces, that share a `Family`.
_ROWS = {
    """
    afmoe axk1 axk2 beam deepseek_ocr2 deepseek_ocr2_text deepseek_v2 deepseek_v3 deepseek_v32
    dots1 dots3_note dots3_note_text ernie4_5_moe ernie4_5_vl_moe ernie4_5_vl_moe_text exaone_moe
    flint glm4_moe glm4_moe_lite glm4v_moe glm4v_moe_text glm_moe_dsa hy_v3 kimi_linear kolibri1
    kolibri1_1 laguna lara_mini mellum mimo_v2_flash minicpm5_moe mistral4 mistral_large4
    mistral_large4_text param2moe qwen2_moe qwen3_5_moe qwen3_5_moe_text qwen3_moe qwen3_next
    qwen3_omni_moe qwen3_omni_moe_talker_text qwen3_omni_moe_text qwen3_omni_moe_thinker
    qwen3_vl_moe qwen3_vl_moe_text qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text sarvam_mla
    sarvam_moe solar_open unlimited_ocr unlimited_ocr_text zaya
    """: _PLAIN,
    # Ling, DeepSeekMoE and Kimi K2 ship their own code.
    "bailing_moe deepseek kimi_k2": _PLAIN,
    "kimi_k25": Family(wraps_any_model=True),
    """
    cohere2_moe flex_olmo granitemoe granitemoe_swa granitemoehybrid granitemoeshared
    hunyuan_v1_moe jamba minimax minimax_m2 mixtral olmoe phimoe
    """: _MIXTRAL,
    "aria aria_text": dataclasses.replace(
        _MIXTRAL, activation_key=None, names={"fc1": "gate_up", "fc2": "down"}
    ),
    "bailing_hybrid step3p5 step3p7": Family(formula="clamped_after"),
    "dbrx": Family(
        width_keys=("ffn_hidden_size",),
        activation_key="ffn_act_fn",
        names={"mlp.w1": "gate", "mlp.v1": "up", "mlp.w2": "down"},
        flattened=True,
    ),
    "deepseek_v4": Family(width_keys=_EITHER_WIDTH, formula="clamped_before"),
    "diffusion_gemma diffusion_gemma_text gemma4 gemma4_text": Family(
        activation_key="hidden_activation", default_activation="gelu_pytorch_tanh"
    ),
    "glm5_next glm5_next_text hy_v4 hy_v4_vl hy_v4_vl_text": Family(
        activation_key=None, formula="clamped_before"
    ),
    "gpt_oss gpt_oss_puzzle": dataclasses.replace(
        _CLAMPED_AS_GPT_OSS, names={"gate_up_proj": "interleaved"}, always_biased=True
    ),
    "inkling_mm_model inkling_text": Family(width_keys=_EITHER_WIDTH, names=_INKLING_NAMES),
    "inkling2 inkling2_loop inkling2_loop_text inkling2_text": Family(
        width_keys=_EITHER_WIDTH, activation_key=None, formula="softcapped", names=_INKLING_NAMES
    ),
    "lfm2_moe": Family(activation_key=None),
    "llama4 llama4_text": dataclasses.replace(_MIXTRAL, gates_on_input=True),
    "longcat_flash": Family(
        width_keys=("expert_ffn_hidden_size", "moe_intermediate_size"), identity_experts=256
    ),
    "minimax_m3_vl minimax_m3_vl_text": _CLAMPED_AS_GPT_OSS,
    "nemotron_h": Family(activation_key="mlp_hidden_act", default_activation="relu2", gated=False),
    "openai_privacy_filter": dataclasses.replace(_CLAMPED_AS_GPT_OSS, always_biased=True),
    "switch_transformers": Family(
        width_keys=("d_ff",), activation_key="dense_act_fn", default_activation="relu", gated=False
    ),
    "doge": Family(refusal="its experts are rows of two embedding tables"),
    "ergo muse_spark muse_spark_text": Family(refusal="it normalizes each expert's result"),
    "jetmoe": Family(refusal="it adds a bias to the sum of the experts' results"),
    "nllb-moe": Family(refusal="it scales each expert's result by 1 - moe_token_dropout"),
}
FAMILIES = {name: family for names, family in _ROWS.items() for name in names.split()}

# A config with no `model_type` is the user's own, and is taken at its word.
OWN = Family(
    width_keys=(), activation_key=None, default_activation="swiglu", formula="stated", gated=None
)
# Of any other model nothing is known, so the caller must name the activation.
UNKNOWN = Family(width_keys=(), activation_key=None, gated=None)


def model_type_of(config: Config) -> str | None:
    """The outermost known `model_type`, whose code builds the parts within it, or else the last."""
    for model_type in config.model_types:
        if model_type in FAMILIES and not FAMILIES[model_type].wraps_any_model:
            return model_type
    return config.model_types[-1] if config.model_types else None


def family_of(config: Config) -> Family:
    """The family of `model_type_of(config)`, if `Experts` can give its result."""
    model_type = model_type_of(config)
    family = OWN if model_type is None else FAMILIES.get(model_type, UNKNOWN)
    if family.refusal:
        raise ValueError(
            f"load_experts cannot give the result of model_type {model_type!r}, since "
            f"{family.refusal}; read its tensors yourself, and build the layer from "
            "jax_sgmm.grouped_dense"
        )
    return family
