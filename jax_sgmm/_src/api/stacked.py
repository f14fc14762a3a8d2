"""`scan_layers`, which runs a stack of layers without copying their weights."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmm._src.core.formats import ELEMENTS
from jax_sgmm._src.core.jax_workarounds import before_4bit_bitcast

Carry = TypeVar("Carry")


def scan_layers(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    layers: object,
    *,
    unroll: bool = True,
) -> tuple[Carry, Any]:
    """`jax.lax.scan(f, init, layers)`, in which each layer's weights are read where they are.

    Under `lax.scan`, XLA copies FP4 and INT4 weights in every layer. Call this under `jit`.

    Args:
        f: Takes the carry and one layer's slice of `layers`, and gives the carry and an output.
        init: The first carry.
        layers: A pytree whose leaves are stacked along a first axis, as by `jax.tree.map`.
        unroll: False keeps the loop. That compiles sooner, but costs microseconds in each layer.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from jax_sgmm import quantize, ragged_dot, scan_layers
        >>> weights = [quantize(jnp.full((1, 32, 32), n), "mxfp4", axis=-2) for n in (1.0, 2.0)]
        >>> stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
        >>> def layer(x, w):
        ...     return ragged_dot(x, w, [1], recipe=None), None
        >>> scan_layers(layer, jnp.ones((1, 32)), stack)[0][0, 0].item()
        2048.0
    """
    if not isinstance(unroll, bool | np.bool_):
        raise TypeError(
            f"unroll must be True or False, but was {unroll!r}; XLA copies the weights of a loop "
            "that is unrolled in part"
        )
    leaves, tree = jax.tree.flatten(layers)
    dtypes = [leaf.dtype if _pairs_up(leaf) else None for leaf in leaves]

    def on_bytes(carry: Carry, slices: list[jax.Array]) -> tuple[Carry, Any]:
        pairs = zip(slices, dtypes, strict=True)
        layer = (x if dtype is None else _from_bytes(x, dtype) for x, dtype in pairs)
        carry, output = f(carry, jax.tree.unflatten(tree, layer))
        # XLA lets a kernel either write into the stacked outputs or read from a stack, not both.
        return carry, lax.optimization_barrier(output)

    stacks = [_to_bytes(leaf) if _pairs_up(leaf) else leaf for leaf in leaves]
    return lax.scan(on_bytes, init, stacks, unroll=bool(unroll))


def _pairs_up(leaf: Any) -> bool:
    """Whether its rows consist of whole bytes of two elements."""
    element = ELEMENTS.get(getattr(leaf, "dtype", jnp.dtype(float)))
    return element is not None and element.bits == 4 and leaf.ndim > 1 and leaf.shape[-1] % 2 == 0


def _to_bytes(stack: jax.Array) -> jax.Array:
    """Under `jit` this moves no data, and nor does its inverse."""
    stack = before_4bit_bitcast(stack)
    pairs = jnp.reshape(stack, (*stack.shape[:-1], stack.shape[-1] // 2, 2))
    return lax.bitcast_convert_type(pairs, jnp.uint8)


def _from_bytes(packed: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    return lax.collapse(lax.bitcast_convert_type(packed, dtype), packed.ndim - 1)
