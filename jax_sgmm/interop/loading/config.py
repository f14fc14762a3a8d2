"""What a model's `config.json` says about its experts."""

from collections.abc import Iterator
from typing import Any

import jax

from jax_sgmm._src.core.activations import ClampedSwiGLU, GatedName

Config = dict[str, Any]

_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_ACTIVATIONS: dict[str, GatedName] = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_new": "geglu",
    "gelu_pytorch_tanh": "geglu",
    "quick_gelu": "qgeglu",
    "relu": "reglu",
    "relu2": "sreglu",
}


def _nested(config: Config) -> Iterator[Config]:
    """The config, and each config inside it with what it inherits."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config") and key != "quantization_config":
            rest = {name: entry for name, entry in config.items() if not isinstance(entry, dict)}
            yield from _nested(
                rest | {"quantization_config": config.get("quantization_config")} | value
            )


def stated_count(config: Config) -> int | None:
    """The number of routed experts."""
    stated = (config.get(key) for key in _COUNTS)
    return next((int(count) for count in stated if isinstance(count, int | float | str)), None)


def of_experts(config: Config, count: int) -> Config:
    """The part of `config` that describes experts; of several, the one with `count` of them."""
    parts = [part for part in _nested(config) if stated_count(part)] or [config]
    return next((part for part in parts if stated_count(part) == count), parts[0])


def stated_block(config: Config) -> tuple[int, int] | None:
    """The extent of an FP8 block."""
    quantization = config.get("quantization_config") or {}
    schemes = [
        group.get("weights") or {} for group in quantization.get("config_groups", {}).values()
    ]
    blocks = [quantization.get("weight_block_size"), *(s.get("block_structure") for s in schemes)]
    return next((tuple(block) for block in blocks if isinstance(block, list)), None)


def activation_of(config: Config) -> GatedName | ClampedSwiGLU:
    """The experts' activation."""
    model, limit = config.get("model_type"), config.get("swiglu_limit")
    key = next((key for key in ("hidden_act", "hidden_activation") if config.get(key)), None)
    name = config[key] if key else "silu"
    for other, value in config.items():
        if (
            "swiglu" in other
            and other not in ("swiglu_limit", "swiglu_alpha")
            and any(jax.tree.leaves(value))
        ):
            raise _unknown(other, value)
    if model == "gpt_oss" or name == "swigluoai" or "swiglu_alpha" in config:
        return ClampedSwiGLU(limit or 7.0, config.get("swiglu_alpha") or 1.702)
    if model == "deepseek_v4":
        limit = config.get("swiglu_limit", 10.0)
    if name not in _ACTIVATIONS or (limit and _ACTIVATIONS[name] != "swiglu"):
        raise _unknown(key, name)
    return ClampedSwiGLU(limit, alpha=1.0, offset=0.0) if limit else _ACTIVATIONS[name]


def caveat_of(config: Config) -> str | None:
    """How the model's layer differs from a gated sum of these experts' results, if it does."""
    if str(config.get("model_type")).startswith("llama4"):
        return (
            "Llama 4 applies its gate to an expert's input; call "
            "experts(x * gates, expert_ids, jnp.ones_like(gates))"
        )
    if config.get("zero_expert_num"):
        return (
            "config.json has zero_expert_num, whose experts return their input; add x times the "
            "gates of the ids from experts.count on"
        )
    return None


def _unknown(key: str | None, value: Any) -> ValueError:
    return ValueError(
        f"config.json has {key}={value!r}, an activation that load_experts does not know; pass "
        "the experts' function as activation="
    )
