"""Running a layer on rows that are sorted by expert, on one device or a mesh."""

import functools

import jax
import jax.numpy as jnp

from jax_sgmm._src.core import groups, meshes
from jax_sgmm._src.layers import layout
from jax_sgmm._src.layers.projection import Layer
from jax_sgmm._src.layers.routed import on_rows
from jax_sgmm._src.layers.row_function import RowFunction, activate_live_rows
from jax_sgmm._src.layers.stages import Stage, expert_count


def run_dense(
    layer: Layer,
    function: RowFunction | None,
    x: jax.Array,
    stages: tuple[Stage, ...],
    sizes: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    """One projection or two, with the layer's activation or else `function` after the first."""
    if function is None:
        return _run_dense(layer, x, stages, sizes, offset)
    halves = [_run_dense(layer, x, ((branch,),), sizes, offset) for branch in stages[0]]
    bounds, row = groups.bounds_of(sizes, len(x), offset, expert_count(stages)), jnp.arange(len(x))
    live = (row >= bounds[:, 0].min(initial=len(x))) & (row < bounds[:, 1].max(initial=0))
    hidden = activate_live_rows(layer.name, function, halves, live)
    return _run_dense(layer, hidden, stages[1:], sizes, offset) if stages[1:] else hidden


@functools.partial(jax.jit, static_argnums=0)
def _run_dense(
    layer: Layer,
    x: jax.Array,
    stages: tuple[Stage, ...],
    sizes: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    x = meshes.untagged(x)
    bounds = groups.bounds_of(sizes, len(x), offset, expert_count(stages))

    def run(x: jax.Array, stages: tuple[Stage, ...], bounds: jax.Array) -> jax.Array:
        return on_rows(layer, x, stages[0], stages[1] if stages[1:] else (), bounds)

    found = layout.find_layout(x, stages, layer.formats)
    if found is None:
        return run(x, stages, bounds)

    def on_shard(x: jax.Array, experts: tuple[tuple[Stage, ...], jax.Array]) -> jax.Array:
        stages, bounds = experts
        return run(x, stages, jnp.clip(bounds - layout.first_index(found.rows, len(x)), 0, len(x)))

    return layout.run_on_shards(found, on_shard, x, (stages, bounds))
