"""The layers on the arrays of one device. `parallel/` calls the same functions on each shard."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_sgmm._src.core import groups
from jax_sgmm._src.layers.experts import run_experts
from jax_sgmm._src.layers.layer import Arrays, Layer, Projection, Routing
from jax_sgmm._src.layers.row_function import RowFunction, activate_live_rows
from jax_sgmm._src.transforms.slow_path import NO_LAYOUT, warn_in_training

Projections = tuple[Projection, Projection]  # up and down
RunExperts = Callable[[Layer, Arrays, Routing], jax.Array]
RunDense = Callable[[Layer, jax.Array, Projections, jax.Array, jax.Array | None], jax.Array]


class Tokens(NamedTuple):
    """Tokens `[..., H]` and their choices `[..., k]`."""

    x: jax.Array
    ids: jax.Array
    router_weights: jax.Array

    def flattened(self) -> "Tokens":
        """The same with one leading dimension."""
        count = math.prod(self.x.shape[:-1])
        return Tokens(*(array.reshape(count, array.shape[-1]) for array in self))


def run_moe(
    layer: Layer, function: RowFunction | None, tokens: Tokens, projections: Projections
) -> jax.Array:
    """`moe_layer`, with the layer's own activation or else `function`."""
    if function is None:
        return _jitted_moe(layer, None, tokens, projections)
    # A cached trace would keep what the function closed over when it was first called.
    return _moe(layer, function, *jax.tree.map(jnp.asarray, (tokens, projections)))


def _moe(
    layer: Layer, function: RowFunction | None, tokens: Tokens, projections: Projections
) -> jax.Array:
    x, ids, router_weights = tokens.flattened()
    y = on_tokens(layer, function, Arrays(x, router_weights, *projections), Routing(ids=ids))
    return warn_in_training(y.reshape(*tokens.x.shape[:-1], y.shape[1]), NO_LAYOUT)


_jitted_moe = jax.jit(_moe, static_argnums=(0, 1))


def on_tokens(
    layer: Layer,
    function: RowFunction | None,
    arrays: Arrays,
    routing: Routing,
    run: RunExperts = run_experts,
) -> jax.Array:
    """The experts on tokens `[T, H]` that `routing.ids` route."""
    ids = routing.ids
    assert ids is not None
    if ids.size == 0 or arrays.experts == 0:
        return jnp.zeros_like(arrays.x, shape=(len(arrays.x), arrays.down[0].shape[2]))
    if function is not None:
        halves = [run(layer, Arrays(arrays.x, None, (half,), ()), routing) for half in arrays.up]
        live = ((ids >= 0) & (ids < arrays.experts)).ravel()
        arrays = arrays._replace(x=activate_live_rows(layer.name, function, halves, live), up=())
    return run(layer, arrays, routing)


@functools.partial(jax.jit, static_argnums=0)
def on_rows(
    layer: Layer, x: jax.Array, projections: Projections, sizes: jax.Array, offset: jax.Array | None
) -> jax.Array:
    """The experts on rows that are sorted into groups of `sizes`."""
    arrays = Arrays(x, None, *projections)
    bounds = groups.bounds_of(sizes, len(x), offset, arrays.experts)
    return run_experts(layer, arrays, Routing(bounds))


def run_dense(
    layer: Layer,
    function: RowFunction | None,
    x: jax.Array,
    projections: Projections,
    sizes: jax.Array,
    offset: jax.Array | None,
    run: RunDense = on_rows,
) -> jax.Array:
    """`moe_mlp` or `grouped_dense`, with the layer's own activation or else `function`."""
    if function is None:
        return run(layer, x, projections, sizes, offset)
    up, down = projections
    halves = [run(layer, x, ((half,), ()), sizes, offset) for half in up]
    bounds, row = groups.bounds_of(sizes, len(x), offset, up[0].shape[0]), jnp.arange(len(x))
    live = (row >= bounds[:, 0].min(initial=len(x))) & (row < bounds[:, 1].max(initial=0))
    hidden = activate_live_rows(layer.name, function, halves, live)
    return run(layer, hidden, (down, ()), sizes, offset) if down else hidden
