"""Layers as a JAX user composes them from a `ragged_dot` in BF16."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

RaggedDot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def tokamax_dot(implementation: str, x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    import tokamax

    return tokamax.ragged_dot(x, w, sizes, implementation=implementation)


def mlp(dot: RaggedDot, *inputs: jax.Array) -> jax.Array:
    x, w_in, w_out, sizes = inputs
    gate, up = jnp.split(dot(x, w_in, sizes), 2, axis=-1)
    return dot(jax.nn.silu(gate) * up, w_out, sizes)


def layer(dot: RaggedDot, *inputs: jax.Array) -> jax.Array:
    x, gates, w_in, w_out, ids = inputs
    order = jnp.argsort(ids.ravel())
    inverse, sizes = jnp.argsort(order), jnp.bincount(ids.ravel(), length=len(w_in))
    rows = _permute(jnp.repeat(x, ids.shape[1], axis=0), order, inverse)
    results = _permute(mlp(dot, rows, w_in, w_out, sizes), inverse, order)
    return (results.reshape(*ids.shape, -1) * gates[..., None]).sum(axis=1)


@jax.custom_vjp
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`rows[order]`, whose gradient is a gather too, where AD would scatter."""
    return rows[order]


_permute.defvjp(
    lambda rows, order, inverse: (rows[order], inverse),
    lambda inverse, drows: (drows[inverse], None, None),
)
