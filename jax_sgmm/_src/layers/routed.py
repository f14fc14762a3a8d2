"""The experts on one device: on sorted rows or on routed tokens, and their rule for `vmap`.

JAX would give a `custom_vjp` one weight gradient for each member of a batch, and then add them.
Where the members share their weights, the batch here becomes one call on all of their tokens, in
which each expert has a run of rows for each member.
"""

import functools
from typing import Any

import jax
from jax import export, lax
from jax.ad_checkpoint import checkpoint_name

from jax_sgmm._src import ops
from jax_sgmm._src.core import checks
from jax_sgmm._src.core.routes import Choices, Routes, ids_of_batch, ids_of_rows, window
from jax_sgmm._src.core.specs import DispatchInputs, QuantizeSpec
from jax_sgmm._src.layers.experts import Arrays, Groups, run_experts
from jax_sgmm._src.layers.projection import Layer, Projection, expert_count
from jax_sgmm._src.transforms.composite import composite


@functools.partial(jax.jit, static_argnums=0)
def on_rows(
    layer: Layer, x: jax.Array, up: Projection, down: Projection, bounds: jax.Array
) -> jax.Array:
    """The layer for rows that are sorted into the groups of `bounds`."""
    rows, experts = len(x), len(bounds)

    def run(arrays: Arrays, bounds: jax.Array) -> jax.Array:
        return run_experts(layer, arrays, Groups(bounds))

    def batch(mapped: Any, arrays: Arrays, bounds: jax.Array) -> jax.Array | None:
        if 0 in (*bounds.shape, rows):
            return None
        ids = ids_of_rows(bounds if mapped[1] else bounds[None], rows)
        choices = Choices(ids if mapped[1] else ids[0])
        return _as_one_call(layer, experts, 1, (mapped[0], Choices(mapped[1])), arrays, choices)

    return composite(layer.name, run, Arrays(x, None, up, down), bounds, batch=batch)


@functools.partial(jax.jit, static_argnums=0)
def on_tokens(
    layer: Layer,
    x: jax.Array,
    gates: jax.Array | None,
    up: Projection,
    down: Projection,
    choices: Choices,
) -> jax.Array:
    """The layer for tokens that `choices` route.

    In place of a projection that is left out, it takes or gives a row for each choice, unsorted.
    """
    return _routed(layer, expert_count(up or down), 1, Arrays(x, gates, up, down), choices)


def _routed(
    layer: Layer, experts: int, members: int, arrays: Arrays, choices: Choices
) -> jax.Array:
    """`on_tokens`, where the ids count `members` runs for each expert."""

    def run(arrays: Arrays, choices: Choices) -> jax.Array:
        routes, bounds = ops.sort_by_expert(choices.ids, experts * members)
        if layer.window is not None and choices.first_row is not None:
            routes, bounds = window(routes, bounds, choices.first_row, layer.window)
        routes, bounds = checkpoint_name((routes, bounds), f"{layer.name}_routes")
        if not arrays.up:
            arrays = arrays._replace(x=_to_rows(arrays.x, routes, bounds))
        groups = Groups(bounds.reshape(experts, 2 * members), routes, choices.ids, choices.slots)
        y = run_experts(layer, arrays, groups)
        return y if arrays.down else _to_choices(y, routes, bounds)

    is_local = choices.slots is None and layer.window is None and not any(layer.exchange)
    batch = functools.partial(_as_one_call, layer, experts, members) if is_local else None
    return composite(layer.name, run, arrays, choices, batch=batch)


def _as_one_call(
    layer: Layer, experts: int, members: int, mapped: Any, arrays: Arrays, choices: Choices
) -> jax.Array | None:
    """The result for a batch, or None unless its members share weights and fit in one call."""
    (has_x, has_gates, *weights), (has_ids, *_) = mapped
    if any(jax.tree.leaves(weights)):
        return None
    pairs: Any = (arrays.x, has_x), (arrays.gates, has_gates), (choices.ids, has_ids)
    size = next(array.shape[0] for array, has in pairs if has and array is not None)
    if export.is_symbolic_dim(size):
        return None
    x, gates, ids = (a if has or a is None else lax.broadcast(a, (size,)) for a, has in pairs)
    if not 0 < ids.size <= checks.MAX_DIMENSION or experts * members * size > checks.MAX_GROUPS:
        return None
    x, gates = jax.tree.map(lambda array: lax.collapse(array, 0, 2), (x, gates))
    ids = ids_of_batch(ids, experts * members)
    y = _routed(layer, experts, members * size, arrays._replace(x=x, gates=gates), Choices(ids))
    return y.reshape(size, len(y) // size, y.shape[1])


def _by_choice(routes: Routes) -> Routes:
    """The same routes, with each choice as a token of its own."""
    return Routes(routes.row_of_choice.reshape(-1, 1), routes.choice_of_row, routes.choice_of_row)


@jax.custom_vjp
def _to_rows(per_choice: jax.Array, routes: Routes, bounds: jax.Array) -> jax.Array:
    """Sort an array that has a row for each choice."""
    inputs = DispatchInputs(per_choice, _by_choice(routes), bounds)
    rows = ops.dispatch(inputs, QuantizeSpec(plain=True, zero_padding=False)).plain
    assert rows is not None
    return rows


@jax.custom_vjp
def _to_choices(rows: jax.Array, routes: Routes, bounds: jax.Array) -> jax.Array:
    """The inverse, with zeros for a choice that has no row."""
    return ops.combine(rows, _by_choice(routes), None, rows.dtype)


# The rules call the plain functions, which a second derivative can take in forward mode.
_to_rows.defvjp(
    lambda x, *order: (_to_rows.fun(x, *order), order),
    lambda order, dy: (_to_choices.fun(dy, *order), None, None),
)
_to_choices.defvjp(
    lambda x, *order: (_to_choices.fun(x, *order), order),
    lambda order, dy: (_to_rows.fun(dy, *order), None, None),
)
