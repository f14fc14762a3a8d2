"""Running a layer on rows that are sorted by expert, on one device or a mesh."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.core import collectives, groups, meshes
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.parallel import Parallel
from jax_sgmm._src.layers import layout as layouts
from jax_sgmm._src.layers.layout import MeshLayout
from jax_sgmm._src.layers.on_shards import Projections, for_shard, run_on_shards, with_bias_once
from jax_sgmm._src.layers.projection import Layer, projections_of
from jax_sgmm._src.layers.routed import on_rows
from jax_sgmm._src.layers.row_function import RowFunction, activate_live_rows
from jax_sgmm._src.layers.stages import Stage, expert_count
from jax_sgmm._src.transforms.composite import composite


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
    bounds = groups.bounds_of(sizes, len(x), offset, expert_count(stages))
    args = meshes.untagged(x), projections_of(stages), bounds
    run = functools.partial(_on_mesh, layer)
    if not meshes.is_partitioned(args):
        return run(*args)
    return composite(layer.name, run, *args, beside_batch=lambda a: functools.partial(run, busy=a))


def _on_mesh(
    layer: Layer, x: jax.Array, projections: Projections, bounds: jax.Array, busy: Axes = ()
) -> jax.Array:
    layout = _choose_layout(layer, x, projections, busy)
    if layout is None:
        return on_rows(layer, x, projections[0], sum(projections[1:], ()), bounds)
    body = functools.partial(_on_shard, layer, layout)
    return run_on_shards(layer, layout, body, x, projections, bounds)


def _choose_layout(
    layer: Layer, x: jax.Array, projections: Projections, busy: Axes
) -> MeshLayout | None:
    """The layout that the types show, or None if the layer must be split GEMM by GEMM."""
    layout = layouts.find_layout(Parallel(), x, projections, busy)
    mesh = layout.mesh
    if not mesh.explicit_axes or mesh.auto_axes or layout.manual:
        return None
    if layouts.moves_weights(layer, layout, projections[0]):
        return None
    # A single projection would leave its result split over the width.
    if layout.shard_count(layout.width) > 1 and not (
        projections[1:] and layouts.width_fits(layer, layout, projections)
    ):
        return None
    rows = tuple(axis for axis in layout.token_axes if axis not in layout.experts)
    return layout._replace(tokens=(rows,))


def _on_shard(
    layer: Layer, layout: MeshLayout, x: jax.Array, projections: Projections, bounds: jax.Array
) -> jax.Array:
    layer, (up, *down) = for_shard(layer, layout, projections, x)
    bounds = jnp.clip(bounds - collectives.first_index(layout.token_axes, len(x)), 0, len(x))
    x = collectives.spread(x, layout.width)
    y = on_rows(layer, x, up, with_bias_once(sum(down, ()), layout), bounds)
    # A row has one expert, so that this sum is exact in any dtype.
    y = lax.psum(y, layout.experts) if layout.experts else y
    return collectives.add_up(y, layout.width)
