"""The sort by expert and the combination. Both only gather floats, so they are deterministic."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.routes import Routes, at_choices


def _scatter(values: jax.Array, index: jax.Array, size: int) -> jax.Array:
    """Zeros of `size` with `values` at `index`, which lies within it."""
    zeros = jnp.zeros_like(values, shape=size)
    return zeros.at[index].set(values, mode="promise_in_bounds", wrap_negative_indices=False)


def sort_by_expert(ids: jax.Array, experts: int) -> tuple[Routes, jax.Array]:
    """The routes and the group bounds for int32 `ids [T, k]`."""
    named = (ids >= 0) & (ids < experts)
    keys, positions = jnp.where(named, ids, experts).ravel(), jnp.arange(ids.size, dtype=jnp.int32)
    keys, choice = lax.sort((keys, positions), num_keys=1, is_stable=True)
    row = _scatter(positions, choice, ids.size)
    # The last row of each expert marks its end. An expert without rows ends where it starts.
    # All other rows write to a spare last entry.
    following = lax.pad(keys, jnp.int32(experts), [(-1, 1, 0)])
    marks = jnp.where(keys < following, keys + 1, experts + 1)
    ends = _scatter(positions + 1, marks, experts + 2)
    edges, token = lax.cummax(ends[:-1]), lax.div(choice, np.int32(ids.shape[1]))
    routes = Routes(jnp.where(named, row.reshape(ids.shape), -1), choice, token)
    return routes, jnp.stack([edges[:-1], edges[1:]], axis=1)


def combine(
    rows: jax.Array, row_of_choice: jax.Array, router_weights: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    """See `ops.combine`. Dead rows may hold garbage."""

    def term(j: int) -> jax.Array:
        row = row_of_choice[:, j]
        value = upcast(at_choices(rows, row))
        if router_weights is None:
            return value
        return value * jnp.where(row >= 0, router_weights[:, j].astype(value.dtype), 0)[:, None]

    # A chain of additions fuses with its gathers into one pass, which a reduction may not.
    return functools.reduce(operator.add, map(term, range(row_of_choice.shape[1]))).astype(dtype)
