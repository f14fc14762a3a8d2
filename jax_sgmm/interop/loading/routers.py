"""How each known family of models routes its tokens, and what shared expert it has.

As in `families.py`, each row comes from the model's code. `tests/interop/test_transformers.py`
compares the rows with transformers.
"""

import dataclasses
from typing import Literal

from jax_sgmm._src.core.router import Scoring
from jax_sgmm.interop.loading.config import Config
from jax_sgmm.interop.loading.families import model_type_of

# In `shared_width`, this stands for the number of shared experts under any of its names.
SHARED_COUNT = "n_shared_experts"


@dataclasses.dataclass(frozen=True)
class Router:
    """What a family's code does around its routed experts. The defaults are Mixtral's."""

    # The keys for options that the code reads. A field of such an option holds its default.
    reads: tuple[str, ...] = ()
    scoring: Scoring = "softmax"
    normalize: bool | None = True
    scale: float = 1.0
    # The defaults of `n_group` and `topk_group`, or None if the code has no groups.
    groups: tuple[int, int] | None = None
    # The values of `topk_method` that the code knows, with the default first.
    methods: tuple[str, ...] = ("noaux_tc",)
    # Whether experts outside the best groups stay in the choice, with a biased score of 0.
    zeroes_other_groups: bool = False
    router_bias: bool = False
    # For `score_bias`, `has_shared` and `shared_gate`, None means that only the tensors can tell.
    score_bias: bool | None = False
    # The keys whose product is the shared expert's width.
    shared_width: tuple[str, ...] = ()
    has_shared: bool | None = False  # where the config does not state that width
    shared_gate: bool | None = False
    # The shared expert has the routed experts' activation, SwiGLU, or SwiGLU with its own limits.
    shared_activation: Literal["routed", "swiglu", "clamped_after"] = "routed"
    # Why `MoE` cannot give this family's result, if it cannot.
    refusal: str | None = None


_like = dataclasses.replace


def _shared(router: Router, *width: str) -> Router:
    return _like(router, shared_width=width, has_shared=True)


_NORM, _SCALE = "norm_topk_prob", "routed_scaling_factor"
_BY_COUNT = (SHARED_COUNT, "moe_intermediate_size")
_SHARED_SIZE = "shared_expert_intermediate_size"

_MIXTRAL = Router()
_QWEN = Router(reads=(_NORM,))
_QWEN_GATED = _like(_shared(_QWEN, _SHARED_SIZE), shared_gate=True)
_SIGMOID = Router(scoring="sigmoid", score_bias=True)
_GROUPED = _like(_SIGMOID, reads=(_NORM, _SCALE), groups=(1, 1))
_GLM = _shared(_GROUPED, *_BY_COUNT)
_DEEPSEEK_V3 = _like(_GLM, scale=2.5, groups=(8, 4))
_KIMI_LINEAR = _like(_GLM, reads=(_NORM, "moe_renormalize", _SCALE), scale=2.446)
_MISTRAL = _like(_GLM, scoring="softmax", score_bias=False)

# Each row has the model types, separated by spaces, that share a `Router`.
_ROWS = {
    "granitemoe minimax mixtral qwen3_vl_moe qwen3_vl_moe_text": _MIXTRAL,
    "granitemoe_swa granitemoeshared": Router(shared_width=("shared_intermediate_size",)),
    "granitemoehybrid": _shared(_MIXTRAL, "shared_intermediate_size"),
    "aria aria_text": _shared(_MIXTRAL, SHARED_COUNT, "intermediate_size"),
    "hunyuan_v1_moe": _shared(_MIXTRAL, "intermediate_size"),
    "gpt_oss openai_privacy_filter": Router(router_bias=True),
    "jamba": Router(normalize=False),
    "dbrx": Router(reads=("moe_normalize_expert_weights",)),
    "cohere2_moe": Router(
        reads=(_NORM, "expert_selection_fn", "shared_expert_combination_strategy"),
        shared_width=(SHARED_COUNT, "intermediate_size"),
    ),
    "ernie4_5_moe": _shared(Router(score_bias=True), *_BY_COUNT),
    "llama4 llama4_text": _shared(Router(scoring="sigmoid", normalize=False), "intermediate_size"),
    # Qwen, and those that route as it does.
    "flex_olmo olmoe qwen3_moe": _like(_QWEN, normalize=False),
    "mellum qwen3_omni_moe qwen3_omni_moe_text qwen3_omni_moe_thinker": _QWEN,
    "qwen2_moe qwen3_omni_moe_talker_text": _like(_QWEN_GATED, normalize=False),
    "qwen3_next qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text": _QWEN_GATED,
    "qwen3_5_moe qwen3_5_moe_text": _like(_QWEN_GATED, reads=()),
    "lara_mini": _shared(_QWEN, _SHARED_SIZE),
    "flint": _shared(_like(_QWEN, scoring="sigmoid"), _SHARED_SIZE),
    # Groups of experts, as in DeepSeek-V2 and V3.
    "deepseek_ocr2 deepseek_ocr2_text deepseek_v2 unlimited_ocr unlimited_ocr_text": _like(
        _MISTRAL, reads=(_SCALE,), normalize=False, methods=("greedy", "group_limited_greedy")
    ),
    "deepseek_v3 deepseek_v32 kimi_k2 kimi_k25": _DEEPSEEK_V3,
    "glm4_moe glm4v_moe glm4v_moe_text solar_open": _GLM,
    """
    exaone_moe glm5_next glm5_next_text glm_moe_dsa param2moe sarvam_mla sarvam_moe
    """: _like(_GLM, scale=2.5),
    "glm4_moe_lite": _like(_GLM, scale=1.8),
    "minicpm5_moe": _like(_GLM, scale=3.66),
    "dots1": _like(_GLM, normalize=False),
    "dots3_note dots3_note_text": _shared(
        _GROUPED, SHARED_COUNT, "shared_experts_intermediate_size"
    ),
    "axk2": _like(_GLM, scale=2.5, zeroes_other_groups=True),
    "hy_v4 hy_v4_vl hy_v4_vl_text": _like(_GLM, scale=2.827, shared_activation="swiglu"),
    "kimi_linear": _KIMI_LINEAR,
    "bailing_hybrid": _like(
        _KIMI_LINEAR, scale=2.5, groups=(8, 4), shared_activation="clamped_after"
    ),
    "beam": _like(_GROUPED, scale=2.5, groups=(8, 4)),
    "mimo_v2_flash": _GROUPED,
    "nemotron_h": _shared(_GROUPED, "moe_shared_expert_intermediate_size"),
    "mistral4": _MISTRAL,
    "mistral_large4 mistral_large4_text": _like(_MISTRAL, reads=(_SCALE,)),
    # A bias for the choice, without groups.
    "minimax_m2": _SIGMOID,
    "minimax_m3_vl minimax_m3_vl_text": _shared(
        _like(_SIGMOID, reads=(_SCALE,), scale=2.0), "shared_intermediate_size"
    ),
    "afmoe": _shared(_like(_SIGMOID, reads=("route_scale",)), *_BY_COUNT),
    "hy_v3": _shared(_like(_SIGMOID, reads=("router_scaling_factor",), scale=2.826), *_BY_COUNT),
    "laguna": _shared(_like(_SIGMOID, reads=("moe_routed_scaling_factor",)), _SHARED_SIZE),
    "lfm2_moe": _like(_SIGMOID, reads=(_NORM, _SCALE, "use_expert_bias")),
    "step3p5 step3p7": _shared(
        _like(_SIGMOID, reads=("moe_router_scaling_factor",), shared_activation="clamped_after"),
        "share_expert_dim",
    ),
    "deepseek_v4": _shared(
        _like(_SIGMOID, reads=("scoring_func", _SCALE), scoring="sqrtsoftplus", scale=1.5),
        "moe_intermediate_size",
    ),
    "inkling2 inkling2_loop inkling2_loop_text inkling2_text": _like(
        _SIGMOID, reads=("scoring_func", "route_scale", _SCALE), scale=8.0
    ),
}
_REFUSALS = {
    "axk1": "it normalizes the block's result",
    "bailing_moe deepseek gpt_oss_puzzle": "its router has not been compared with its own code",
    "diffusion_gemma diffusion_gemma_text gemma4 gemma4_text": (
        "its router and its experts take the tokens under different norms"
    ),
    "ernie4_5_vl_moe ernie4_5_vl_moe_text": "it has separate experts for text and for images",
    "inkling_mm_model inkling_text": "it normalizes the routed and the shared gates together",
    "kolibri1 kolibri1_1": "it adds the bias for the choice to the logits, and not to the scores",
    "longcat_flash": "its router also chooses experts that return their input",
    "phimoe": "it routes with SparseMixer",
    "switch_transformers": "it drops the tokens that exceed an expert's capacity",
    "zaya": "its router is a network that also reads the router of the layer before",
}
_ROWS |= {names: Router(refusal=why) for names, why in _REFUSALS.items()}
ROUTERS = {name: router for names, router in _ROWS.items() for name in names.split()}

# A config with no `model_type` is the user's own, and is taken at its word.
OWN = Router(
    reads=("scoring_func", _NORM, _SCALE),
    normalize=None,
    groups=(1, 1),
    methods=("noaux_tc", "greedy", "group_limited_greedy"),
    score_bias=None,
    shared_width=_BY_COUNT,
    has_shared=None,
    shared_gate=None,
)


def inexpressible(why: str) -> ValueError:
    """The refusal of a block whose result `MoE` cannot give."""
    return ValueError(
        f"MoE.from_pretrained cannot give this block's result, since {why}; read its routed "
        "experts with interop.load_experts, and route the tokens yourself"
    )


def router_of(config: Config) -> Router | None:
    """The model's row, if `MoE` can give its result, or None for an unknown `model_type`."""
    model_type = model_type_of(config)
    if model_type is None:
        return OWN
    # The parts of one model may route differently, as Qwen3-Omni's thinker and talker do.
    part = config.model_types[-1]
    router = ROUTERS.get(part if part in ROUTERS and part.startswith(model_type) else model_type)
    if router and router.refusal:
        raise inexpressible(router.refusal)
    return router
