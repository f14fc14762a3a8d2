"""The checks of the arguments of `MoE.from_experts`."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_sgmm._src.container import Quantized, check_leaves
from jax_sgmm._src.core import checks
from jax_sgmm.interop.experts import Experts, Stack


class Loaded(NamedTuple):
    """What `from_experts` hands to the constructor in place of random weights."""

    experts: Experts
    router: jax.Array | None
    dtype: np.dtype | None  # the arrays are cast to it, or with None keep their own


def check_loaded(
    experts: Experts, router: ArrayLike | None, options: Mapping[str, object]
) -> Loaded:
    """The given weights, if they make one layer and each of `options` can take effect."""
    experts = _check_experts(experts)
    _check_options(options, experts, has_router=router is not None)
    count, _, features = experts.w_out.shape
    weight = dtype = None
    if router is not None:
        weight = jnp.asarray(checks.typed_array("router", router, checks.FLOATS))
        checks.check_shape("router", weight.shape, (features, count), "as [H, E]")
    if "param_dtype" in options:
        dtype = checks.as_dtype("param_dtype", options["param_dtype"], checks.FLOATS_AND_DOUBLE)
    return Loaded(experts, weight, dtype)


def _check_experts(experts: Experts) -> Experts:
    """`experts`, with each field an array, a `Quantized` or a tuple `(gate, up)` of them."""
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be an interop.Experts, but was {type(experts).__name__}")
    if experts.identity_ids:
        raise ValueError(
            "experts has identity_ids, for which MoE's router has no logits; route the tokens "
            "yourself, and call experts(x, expert_ids, gates)"
        )
    has_halves, fields = checks.is_halves(checks.unwrap(experts.w_in)), dict(vars(experts))
    for name in ("w_in", "w_out", "b_in", "b_out"):
        value = checks.unwrap(fields[name])
        if has_halves and name.endswith("_in") and isinstance(value, tuple | list):
            fields[name] = tuple(_check_stack(name, half) for half in value)
        elif value is not None:
            fields[name] = _check_stack(name, value)
    return dataclasses.replace(experts, **fields)


def _check_stack(field: str, value: object) -> Stack:
    name, stack = f"experts.{field}", checks.unwrap(value)
    if not isinstance(stack, Quantized):
        stack = checks.typed_array(name, stack, checks.FLOATS_AND_DOUBLE)
    checks.check_rank(name, stack.shape, "[G, K, N]" if field.startswith("w_") else "[G, N]")
    if isinstance(stack, Quantized):
        check_leaves(name, stack)
    return stack


def _check_options(options: Mapping[str, object], experts: Experts, has_router: bool) -> None:
    """Refuse options of `from_experts` that cannot take effect."""
    if options.get("rngs") is None:
        if not has_router:
            raise ValueError("from_experts needs router=, or rngs= to draw a random router")
        if options.get("shared_width"):
            raise ValueError(
                "shared_width adds a random shared expert to the loaded ones; pass rngs= to draw "
                "it, or leave shared_width out"
            )
    if "kernel_init" in options and has_router and not options.get("shared_width"):
        raise ValueError(
            "kernel_init has nothing to draw, since the experts and the router are given; leave "
            "it out"
        )
    has_biases = experts.b_in is not None or experts.b_out is not None
    if has_biases and not checks.as_flag("use_bias", options.get("use_bias", True)):
        raise ValueError(
            "use_bias is False, but the experts have biases; leave use_bias out, or drop them with "
            "dataclasses.replace(experts, b_in=None, b_out=None)"
        )
