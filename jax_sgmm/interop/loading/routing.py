"""The options of `route` that a model's config and its family's row call for."""

import reprlib
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar, cast, get_args

from jax_sgmm._src.core.router import Scoring
from jax_sgmm.interop.loading.config import Config, as_number, as_size, bad_value
from jax_sgmm.interop.loading.routers import Router, inexpressible

_Value = TypeVar("_Value")

# The names that configs have for each option.
_K = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "moe_top_k")
_GROUPS = ("n_group", "num_expert_group")
_SCORING = (
    "scoring_func",
    "score_func",
    "score_function",
    "expert_selection_fn",
    "moe_router_activation",
    "moe_router_activation_func",
)
_NORMALIZE = (
    "norm_topk_prob",
    "moe_renormalize",
    "moe_normalize_expert_weights",
    "norm_expert_weight",
    "route_norm",
)
_SCALE = (
    "routed_scaling_factor",
    "route_scale",
    "router_scaling_factor",
    "moe_routed_scaling_factor",
    "moe_router_scaling_factor",
)
# Keys that, if they are set, ask for what `MoE` does not do.
_UNSUPPORTED = ("moe_router_logit_softcapping", "moe_apply_router_weight_on_input")


def routing_options(router: Router, config: Config, given: Collection[str]) -> dict[str, object]:
    """`k` and the routing keywords of `MoE`, without those that the caller has `given`."""
    for key in _UNSUPPORTED:
        if config.values.get(key):
            raise inexpressible(f"config.json sets {key}")

    options: dict[str, object] = {}
    if "k" not in given:
        options["k"] = _read(config, "k", _K, _K, None, as_size)
        if options["k"] is None:
            raise ValueError(f"config.json has no {_K[0]}; pass the experts of a token as k=")
    if "scoring" not in given:
        options["scoring"] = _read(
            config, "scoring", _SCORING, router.reads, router.scoring, _as_scoring
        )
    if "normalize" not in given:
        options["normalize"] = _normalize(router, config)
    if "scale" not in given:
        options["scale"] = _read(config, "scale", _SCALE, router.reads, router.scale, as_number)
    return options | {key: n for key, n in _groups(router, config).items() if key not in given}


def _read(
    config: Config,
    option: str,
    keys: Sequence[str],
    read_keys: Sequence[str],
    default: _Value,
    parse: Callable[[str, object], _Value],
) -> _Value:
    """The value under the first of `keys` that the model's code reads. The others must agree."""
    stated = {key: parse(key, config.of_layer(key)) for key in keys if key in config.values}
    value = next((stated[key] for key in stated if key in read_keys), default)
    for key in stated:
        if stated[key] != value:
            raise ValueError(
                f"config.json has {key}={reprlib.repr(config.values[key])}, but this model's code "
                f"otherwise takes {value!r}; pass the right value as {option}=, or read the "
                "experts alone with interop.load_experts"
            )
    return value


def _as_scoring(key: str, value: object) -> Scoring:
    if value not in get_args(Scoring):
        raise inexpressible(f"config.json has {key}={reprlib.repr(value)}, which route lacks")
    return cast(Scoring, value)


def _as_flag(key: str, value: object) -> bool | None:
    if key == "moe_normalize_expert_weights" and value != 1:  # DBRX states the order of a norm
        raise inexpressible(f"config.json has {key}={reprlib.repr(value)}, which is no sum")
    if value not in (True, False):
        raise bad_value(key, value, "true or false")
    return bool(value)


def _normalize(router: Router, config: Config) -> bool | None:
    # Cohere takes the softmax of the chosen logits alone, which sums to 1 in any case.
    is_cohere = "expert_selection_fn" in router.reads
    if is_cohere and config.values.get("expert_selection_fn", "softmax") == "softmax":
        return True
    # The models' code tests this value for truth, so here a null is false, and not the default.
    is_null = any(key in config.nulls for key in _NORMALIZE if key in router.reads)
    default = False if is_null else router.normalize
    return _read(config, "normalize", _NORMALIZE, router.reads, default, _as_flag)


def _groups(router: Router, config: Config) -> dict[str, int]:
    """The options for groups, or none if they would exclude no expert."""
    if router.groups is None:
        return {}
    method = config.values.get("topk_method", router.methods[0])
    if method not in router.methods:
        raise inexpressible(
            f"config.json has topk_method={reprlib.repr(method)}, which this model's code lacks"
        )
    count = _read(config, "groups", _GROUPS, _GROUPS, router.groups[0], as_size)
    kept = config.sizes(["topk_group"]).get("topk_group", router.groups[1])
    if method == "greedy" or kept == count:
        return {}
    return {"groups": count, "top_groups": kept, "group_best": 2 if method == "noaux_tc" else 1}
