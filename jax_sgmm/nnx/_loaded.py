"""The checks of the arguments of `MoE.from_experts` and `MoE.from_pretrained`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.container import Quantized, check_leaves
from jax_sgmm._src.core import checks
from jax_sgmm.interop.experts import Experts, Stack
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
    """`experts`, with each field an array, a `Quantized` or a tuple `(gate, up)` of them."""
    if not isinstance(experts, Experts):
        raise TypeError(f"{argument} must be an interop.Experts, but was {type(experts).__name__}")
    if experts.identity_ids:
        raise ValueError(
            f"{argument} has identity_ids, for which MoE's router has no logits; route the tokens "
            "yourself, and call experts(x, expert_ids, gates)"
        )
    has_halves, fields = checks.is_halves(checks.unwrap(experts.w_in)), dict(vars(experts))
    for name in ("w_in", "w_out", "b_in", "b_out"):
        value = checks.unwrap(fields[name])
        if has_halves and name.endswith("_in") and isinstance(value, tuple | list):
            fields[name] = tuple(_check_stack(argument, name, half) for half in value)
        elif value is not None:
            fields[name] = _check_stack(argument, name, value)
    return dataclasses.replace(experts, **fields)


def _check_stack(argument: str, field: str, value: object) -> Stack:
    name, stack = f"{argument}.{field}", checks.unwrap(value)
    if not isinstance(stack, Quantized):
        stack = checks.typed_array(name, stack, checks.FLOATS_AND_DOUBLE)
    checks.check_rank(name, stack.shape, "[G, K, N]" if field.startswith("w_") else "[G, N]")
    if isinstance(stack, Quantized):
        check_leaves(name, stack)
    return stack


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
