"""`moe_mlp` and `grouped_dense` on a mesh: whole on each shard, or else GEMM by GEMM."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.core import collectives, groups, meshes
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.parallel import Parallel
from jax_sgmm._src.layers.experts import run_experts
from jax_sgmm._src.layers.layer import Arrays, Layer, Routing
from jax_sgmm._src.layers.local import Projections
from jax_sgmm._src.layers.parallel import layout as layouts
from jax_sgmm._src.layers.parallel import on_shards
from jax_sgmm._src.layers.parallel.layout import MeshLayout
from jax_sgmm._src.transforms.composite import composite


@functools.partial(jax.jit, static_argnums=0)
def on_rows(
    layer: Layer, x: jax.Array, projections: Projections, sizes: jax.Array, offset: jax.Array | None
) -> jax.Array:
    """`local.on_rows` for arrays on a mesh."""
    bounds = groups.bounds_of(sizes, len(x), offset, projections[0][0].shape[0])
    args, run = (meshes.untagged(x), projections, bounds), functools.partial(_on_mesh, layer)
    if not meshes.is_partitioned(args):
        return run(*args)
    return composite(layer.name, run, *args, beside_batch=lambda a: functools.partial(run, busy=a))


def _on_mesh(
    layer: Layer, x: jax.Array, projections: Projections, bounds: jax.Array, busy: Axes = ()
) -> jax.Array:
    layout, fitted = layouts.fitted_layout(layer, Parallel(), x, projections, busy)
    if not _runs_on_shards(layer, layout, fitted):
        return run_experts(layer, Arrays(x, None, *projections), Routing(bounds))
    rows = tuple(axis for axis in layout.token_axes if axis not in layout.experts)
    layout = layout._replace(tokens=(rows,))
    body = functools.partial(_on_shard, layer, layout)
    fitted = on_shards.with_wide_gradients(layout, fitted)
    return on_shards.run_on_shards(layer, layout, body, x, fitted, bounds)


def _runs_on_shards(layer: Layer, layout: MeshLayout, projections: Projections) -> bool:
    """Whether the types show a layout in which each device can run the whole layer."""
    up, down = projections
    if not layout.mesh.explicit_axes or layout.mesh.auto_axes or layout.manual:
        return False
    if layouts.moves_weights(layer, layout, up):
        return False
    # A single projection would leave its result split over the width.
    is_width_whole = layout.shard_count(layout.width) == 1
    return is_width_whole or (bool(down) and layouts.width_fits(layer, layout, projections))


def _on_shard(
    layer: Layer, layout: MeshLayout, x: jax.Array, projections: Projections, bounds: jax.Array
) -> jax.Array:
    layer, (up, down) = on_shards.for_shard(layer, layout, projections, x)
    bounds = jnp.clip(bounds - collectives.first_index(layout.token_axes, len(x)), 0, len(x))
    layer, rows = on_shards.with_wide_results(layer, x) if layout.width and down else (layer, x)
    rows, down = collectives.spread(rows, layout.width), on_shards.with_bias_once(down, layout)
    y = run_experts(layer, Arrays(rows, None, up, down), Routing(bounds))
    # A row has one expert, so that this sum is exact in any dtype.
    y = lax.psum(y, layout.experts) if layout.experts else y
    return collectives.add_up(y, layout.width).astype(x.dtype)
