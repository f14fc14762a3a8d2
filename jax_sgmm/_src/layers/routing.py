"""Moving tokens to their experts and back. Every direction is a gather, so it is deterministic."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.meshes import take


class Routes(NamedTuple):
    """A stable sort of the `T * k` choices by expert, with those of no expert last."""

    choice: jax.Array  # [T * k]: for each sorted row, its index among the choices
    row: jax.Array  # [T, k]: the inverse
    live_rows: jax.Array  # how many rows have an expert


def sort_by_expert(ids: jax.Array, experts: int) -> tuple[Routes, jax.Array]:
    """The routes and the group bounds for int32 `ids [T, k]`."""
    keys = jnp.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    positions = jnp.arange(ids.size, dtype=jnp.int32)
    keys, choice = lax.sort((keys, positions), num_keys=1, is_stable=True)
    row = jnp.zeros_like(choice).at[choice].set(positions, unique_indices=True)
    # The last row of each expert marks its end. An expert without rows ends where it starts.
    # All other rows write to a spare last entry.
    following = lax.pad(keys, jnp.int32(experts), [(-1, 1, 0)])
    marks = jnp.where(keys < following, keys + 1, experts + 1)
    edges = lax.cummax(jnp.zeros_like(keys, shape=experts + 2).at[marks].set(positions + 1)[:-1])
    bounds = jnp.stack([edges[:-1], edges[1:]], axis=1)
    return Routes(choice, row.reshape(ids.shape), edges[-1]), bounds


def _to_rows(tokens: jax.Array, routes: Routes) -> jax.Array:
    return take(tokens, routes.choice // routes.row.shape[1])


def _to_tokens(rows: jax.Array, routes: Routes, gates: jax.Array | None = None) -> jax.Array:
    """Each token's rows, weighted and added in float32. Dead rows may hold anything."""

    def term(j: int) -> jax.Array:
        live = routes.row[:, j, None] < routes.live_rows
        value = jnp.where(live, upcast(take(rows, routes.row[:, j])), 0)
        return value if gates is None else value * jnp.where(live, upcast(gates[:, j, None]), 0)

    # A chain of additions fuses with its gathers into one pass, which a reduction may not.
    return functools.reduce(operator.add, map(term, range(routes.row.shape[1])))


@jax.custom_vjp
def dispatch(x: jax.Array, routes: Routes) -> jax.Array:
    """One row for each choice of each token, sorted by expert."""
    return _to_rows(x, routes)


dispatch.defvjp(
    lambda x, routes: (dispatch(x, routes), routes),
    lambda routes, rows: (_to_tokens(rows, routes).astype(rows.dtype), None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def combine(dtype: Any, rows: jax.Array, gates: jax.Array, routes: Routes) -> jax.Array:
    """Each token's rows, weighted by `gates [T, k]`, added, and rounded to `dtype`."""
    return _to_tokens(rows, routes, gates).astype(dtype)


def _combine_forward(dtype: Any, *args: Any) -> tuple[jax.Array, Any]:
    return combine(dtype, *args), args


def _combine_backward(dtype: Any, residuals: Any, dy: jax.Array) -> tuple[Any, Any, None]:
    rows, gates, routes = residuals
    live = (jnp.arange(len(rows), dtype=jnp.int32) < routes.live_rows)[:, None]
    spread = upcast(_to_rows(dy, routes))
    weights = jnp.where(live, upcast(take(gates.ravel(), routes.choice))[:, None], 0)
    dots = jnp.where(live, spread * jnp.where(live, upcast(rows), 0), 0).sum(axis=1)
    return (spread * weights).astype(rows.dtype), take(dots, routes.row).astype(gates.dtype), None


combine.defvjp(_combine_forward, _combine_backward)
