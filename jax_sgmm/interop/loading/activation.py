"""The experts' activation, from the model's family and its config."""

import math
import re
import reprlib

from jax_sgmm._src.api.types import LayerActivation
from jax_sgmm._src.core.activations import ClampedSwiGLU
from jax_sgmm.interop.activations import ExactGELU, SoftcappedSwiGLU, SwiGLUClampedAfter
from jax_sgmm.interop.loading.config import Config, bad_value
from jax_sgmm.interop.loading.families import Family, Formula

# The names in configs, with what each means without a gate projection and with one.
_MEANINGS: dict[str, tuple[LayerActivation | None, LayerActivation]] = {
    "silu": ("silu", "swiglu"),
    "swish": ("silu", "swiglu"),
    "gelu": (ExactGELU(gated=False), ExactGELU(gated=True)),
    "gelu_python": (ExactGELU(gated=False), ExactGELU(gated=True)),
    "gelu_accurate": ("gelu", "geglu"),
    "gelu_fast": ("gelu", "geglu"),
    "gelu_new": ("gelu", "geglu"),
    "gelu_python_tanh": ("gelu", "geglu"),
    "gelu_pytorch_tanh": ("gelu", "geglu"),
    "quick_gelu": ("qgelu", "qgeglu"),
    "relu": ("relu", "reglu"),
    "relu2": ("srelu", "sreglu"),
    "swiglu": (None, "swiglu"),
    "geglu": (None, "geglu"),
    "qgeglu": (None, "qgeglu"),
    "reglu": (None, "reglu"),
    "sreglu": (None, "sreglu"),
}
_GPT_OSS_NAMES = ("swigluoai", "clamped_swiglu")

# Keys that name the experts' activation, such as `hidden_act` and `activation_function`.
_NAME_KEY = re.compile(
    r"((hidden|mlp|moe|ff|ffn|dense|experts?)_)*(act|activation|nonlinearity)"
    r"(_(fn|func|function|name|type))?"
)
# Keys that hold a constant of it, such as `swiglu_limit` and `mlp_gate_softcap`.
_CONSTANT_KEY = re.compile(
    r"glu"
    r"|(^|_)(act|activation|silu|swish|gelu)_(\w+_)?(alpha|beta|soft_?cap|clamp|clip|limit)"
    r"|(^|_)(mlp|moe|ffn|experts?|gate|up|hidden)_(\w+_)?(soft_?cap|clamp|clip|limit)"
)
_OF_ANOTHER_MODULE = re.compile(r"share|attn|attention|kda|router|loss|lora|vision|audio")

_STEP_LIMITS = ("swiglu_limits", "expert_swiglu_limit_list")
_CONSTANTS_READ: dict[Formula, tuple[str, ...]] = {
    "plain": (),
    "gpt_oss": ("swiglu_limit", "swiglu_alpha", "swiglu_beta"),
    "clamped_before": ("swiglu_limit",),
    "clamped_after": _STEP_LIMITS,
    "softcapped": ("mlp_gate_softcap", "mlp_up_softcap"),
}


def activation_of(family: Family, config: Config, gated: bool) -> LayerActivation:
    """The activation. A key that speaks of it and that the family does not read is refused."""
    names = {key: _name(config, key) for key in config.values if _NAME_KEY.fullmatch(key)}
    formula, key = family.formula, family.activation_key
    if formula == "stated":
        formula, key = _stated_formula(config, names), next(iter(names), None)
    if formula == "gpt_oss":
        names = {k: "silu" if name in _GPT_OSS_NAMES else name for k, name in names.items()}

    name = names.get(key or "", family.default_activation)
    plain = _MEANINGS.get(name, (None, None))[gated]
    if plain is None and key not in names:
        raise ValueError("the experts have no gate projection; name their function as activation=")
    if plain is None:
        raise _refusal(config, str(key), "which load_experts does not know for these experts")
    for other, other_name in names.items():
        if _MEANINGS.get(other_name, (None, None))[gated] != plain:
            raise _refusal(config, other, f"but the model's activation is otherwise {name!r}")
    for other, value in config.values.items():
        is_constant = _CONSTANT_KEY.search(other) and not _OF_ANOTHER_MODULE.search(other)
        is_set = any(value) if isinstance(value, list) else bool(value)
        if is_constant and is_set and other not in _CONSTANTS_READ[formula]:
            raise _refusal(config, other, "which is no part of this model's known activation")

    variant = _swiglu_variant(formula, config)
    if variant is not None and plain != "swiglu":
        raise _refusal(config, str(key), "but its limits are known only for SwiGLU")
    return variant or plain


def _name(config: Config, key: str) -> str:
    value = config.of_layer(key)
    if isinstance(value, dict) and value.keys() <= {"name"}:  # as in DBRX
        value = value.get("name", "silu")
    if not isinstance(value, str):
        raise _refusal(config, key, "which is not the name of an activation")
    return value.strip().lower()


def _stated_formula(config: Config, names: dict[str, str]) -> Formula:
    if "swiglu_alpha" in config.values or any(name in _GPT_OSS_NAMES for name in names.values()):
        return "gpt_oss"
    return "clamped_before" if "swiglu_limit" in config.values else "plain"


def _swiglu_variant(formula: Formula, config: Config) -> LayerActivation | None:
    """What the formula makes of SwiGLU, or None if it changes nothing. The defaults are the code's.

    For DeepSeek-V4 and Step-3.5 a limit of 0 means no limit.
    """
    if formula == "gpt_oss":
        return ClampedSwiGLU(
            limit=_positive(config, "swiglu_limit", 7.0),
            alpha=_positive(config, "swiglu_alpha", 1.702),
            offset=config.number("swiglu_beta", 1.0),
        )
    if formula == "clamped_before":
        limit = config.number("swiglu_limit", 10.0)
        return ClampedSwiGLU(limit, alpha=1.0, offset=0.0) if limit else None
    if formula == "clamped_after":
        limit = config.number(_STEP_LIMITS[0], config.number(_STEP_LIMITS[1], 0.0))
        return SwiGLUClampedAfter(limit) if limit else None
    if formula == "softcapped":
        return SoftcappedSwiGLU(
            gate_cap=_positive(config, "mlp_gate_softcap", 4.0),
            up_cap=_positive(config, "mlp_up_softcap", 25.0),
        )
    return None


def _positive(config: Config, key: str, default: float) -> float:
    number = config.number(key, default)
    if not 0 < number < math.inf:
        raise bad_value(key, number, "positive and finite")
    return number


def _refusal(config: Config, key: str, why: str) -> ValueError:
    return ValueError(
        f"config.json has {key}={reprlib.repr(config.values.get(key))}, {why}; pass the experts' "
        "function as activation="
    )
