"""The checks of the arguments of `MoE.from_experts` and `MoE.from_pretrained`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.core import checks
from jax_sgmm.interop.experts import Experts, check_experts
from jax_sgmm.interop.loading.block import BlockWeights

# The flags of `MoE` that say whether it has the weight of the same name.
_OPTIONAL_WEIGHTS = ("router_bias", "score_bias", "shared_gate")


class Loaded(NamedTuple):
    """What the constructor takes in place of random weights."""

    weights: BlockWeights
    dtype: np.dtype | None  # the arrays are cast to it, or with None keep their own


def check_loaded(
    weights: BlockWeights, options: Mapping[str, Any]
) -> tuple[Loaded, Mapping[str, object]]:
    """The weights, if they make one layer and `options` can take effect, and their defaults."""
    changes = {name: options[name] for name in ("activation", "recipe") if name in options}
    experts = dataclasses.replace(_check_experts("experts", weights.experts), **changes)
    count, _, features = experts.w_out.shape
    router = shared = dtype = None
    if weights.router is not None:
        router = jnp.asarray(checks.typed_array("router", weights.router, checks.FLOATS))
        checks.check_shape("router", router.shape, (features, count), "as [H, E]")
    if weights.shared is not None:
        shared = dataclasses.replace(_check_experts("shared", weights.shared), **changes)
        expected = (1, shared.w_out.shape[1], features)
        checks.check_shape("shared.w_out", shared.w_out.shape, expected, "as one expert [1, I, H]")
    if "param_dtype" in options:
        dtype = checks.as_dtype("param_dtype", options["param_dtype"], checks.FLOATS_AND_DOUBLE)
    weights = weights._replace(experts=experts, router=router, shared=shared)
    _check_draws(options, weights)
    _check_nothing_is_dropped(options, weights)
    flags = {name: getattr(weights, name) is not None for name in _OPTIONAL_WEIGHTS}
    defaults = {"activation": experts.activation, "recipe": experts.recipe, "rngs": None, **flags}
    return Loaded(weights, dtype), defaults


def _check_experts(argument: str, experts: Experts) -> Experts:
    experts = check_experts(argument, experts)
    if experts.identity_ids:
        raise ValueError(
            f"{argument} has identity_ids, for which MoE's router has no logits; route the tokens "
            "yourself, and call experts(x, expert_ids, gates)"
        )
    return experts


def _check_draws(options: Mapping[str, object], weights: BlockWeights) -> None:
    """Refuse to draw a weight without `rngs`, and options for drawing that cannot take effect."""
    draws_shared = options.get("shared_width")
    has_gate = checks.as_flag("shared_gate", options.get("shared_gate", False))
    draws_gate = has_gate and weights.shared_gate is None
    if draws_shared and weights.shared is not None:
        raise ValueError("shared_width would draw a shared expert, but one is loaded; leave it out")
    if options.get("rngs") is None:
        if weights.router is None:
            raise ValueError("from_experts needs router=, or rngs= to draw a random router")
        if draws_shared:
            raise ValueError(
                "shared_width adds a random shared expert to the loaded ones; pass rngs= to draw "
                "it, or leave shared_width out"
            )
        if draws_gate:
            raise ValueError(
                "shared_gate adds a random projection to the loaded weights; pass rngs= to draw "
                "it, or leave shared_gate out"
            )
    if "kernel_init" in options and not (weights.router is None or draws_shared or draws_gate):
        raise ValueError(
            "kernel_init has nothing to draw, since the experts and the router are given; leave "
            "it out"
        )


def _check_nothing_is_dropped(options: Mapping[str, object], weights: BlockWeights) -> None:
    """Refuse a flag that is False for a weight that is loaded."""
    for name in _OPTIONAL_WEIGHTS:
        if getattr(weights, name) is not None and not checks.as_flag(name, options.get(name, True)):
            raise ValueError(f"{name} is False, but the model has one; leave {name} out")
    stacks = filter(None, (weights.experts, weights.shared))
    has_biases = any(stack.b_in is not None or stack.b_out is not None for stack in stacks)
    if has_biases and not checks.as_flag("use_bias", options.get("use_bias", True)):
        raise ValueError(
            "use_bias is False, but the experts have biases; leave use_bias out, or drop them with "
            "dataclasses.replace(experts, b_in=None, b_out=None)"
        )
