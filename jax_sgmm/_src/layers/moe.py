"""Routing tokens through a layer of experts, on one device or a mesh."""

import functools
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmm._src.core import checks, groups, meshes
from jax_sgmm._src.layers import layout
from jax_sgmm._src.layers.projection import Layer
from jax_sgmm._src.layers.routed import on_tokens
from jax_sgmm._src.layers.row_function import RowFunction, activate_live_rows
from jax_sgmm._src.layers.stages import Stage, expert_count

LARGEST_ID = 2**31 - 1

Stages = tuple[Stage, Stage]


def run_moe(
    layer: Layer,
    function: RowFunction | None,
    axis_name: Hashable | None,
    x: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
    stages: Stages,
) -> jax.Array:
    """The layer, with its own activation or else `function`, for any leading dimensions."""
    if function is None:
        return _jitted_on_leading_axes(layer, None, axis_name, x, ids, gates, stages)
    # A cached trace would keep what the function closed over when it was first called.
    return _on_leading_axes(
        layer, function, axis_name, *jax.tree.map(jnp.asarray, (x, ids, gates, stages))
    )


def _on_leading_axes(
    layer: Layer,
    function: RowFunction | None,
    axis_name: Hashable | None,
    x: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
    stages: Stages,
) -> jax.Array:
    ids, (x, gates) = groups.clip_to_int32(ids, -1, LARGEST_ID), meshes.untagged((x, gates))
    run = functools.partial(_on_mesh, layer, function, axis_name)
    if x.ndim == 2:
        return run(x, ids, gates, stages)
    mesh, leading, spec = meshes.mesh_of((x, stages)), x.shape[:-1], meshes.spec_of(x)[:-1]
    # Only the first of the axes that are merged can stay split.
    outermost = PartitionSpec(*spec[:1], *[None] * (x.ndim - len(spec[:1])))
    x, ids, gates = (
        meshes.reshard(a, mesh, outermost).reshape(math.prod(leading), a.shape[-1])
        for a in (x, ids, gates)
    )
    y = run(x, ids, gates, stages)
    sharding = NamedSharding(mesh, outermost) if mesh.explicit_axes else None
    y = lax.reshape(y, (*leading, y.shape[1]), out_sharding=sharding)
    return meshes.reshard(y, mesh, PartitionSpec(*spec, None))


_jitted_on_leading_axes = jax.jit(_on_leading_axes, static_argnums=(0, 1, 2))


def _on_mesh(
    layer: Layer,
    function: RowFunction | None,
    axis_name: Hashable | None,
    x: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
    stages: Stages,
) -> jax.Array:
    mesh, mixture = meshes.mesh_of((x, stages)), functools.partial(_mixture, layer, function)
    rows = NamedSharding(mesh, PartitionSpec(meshes.spec_of(x)[0], None))
    if axis_name is not None or mesh.manual_axes:
        # Routing needs all of this shard's tokens, which any remaining Explicit axes may split.
        x, ids, gates = map(meshes.replicate, (x, ids, gates))
        result = _across_devices(mixture, meshes.axes_of(axis_name), x, ids, gates, stages)
        return meshes.reshard(result, mesh, rows.spec)
    found = layout.find_layout(x, stages, layer.formats)
    if found is not None:
        on_shard = functools.partial(mixture, found.experts)
        return layout.run_on_shards(found, on_shard, (x, ids, gates), stages)
    return meshes.left_to_partitioner(functools.partial(mixture, ()), rows)(x, ids, gates, stages)


def _across_devices(
    mixture: Callable[..., jax.Array],
    axes: tuple[str, ...],
    x: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
    stages: Stages,
) -> jax.Array:
    """The layer for this device's tokens, through the experts of all devices along `axes`."""
    if not axes:
        return mixture(axes, x, ids, gates, stages)
    # JAX cannot lower a reduce-scatter beside Explicit axes, and each transposes to the other.
    whole = NamedSharding(meshes.mesh_of((x, stages)), PartitionSpec(None, None))
    gather, scatter = (
        meshes.left_to_partitioner(functools.partial(collective, axis_name=axes, tiled=True), whole)
        for collective in (lax.all_gather, lax.psum_scatter)
    )
    return scatter(mixture(axes, gather(x), gather(ids), gather(gates), stages)).astype(x.dtype)


def _mixture(
    layer: Layer,
    function: RowFunction | None,
    axes: tuple[str, ...],
    x: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
    stages: Stages,
) -> jax.Array:
    """What this device's experts add to each token, unrounded if others along `axes` add more."""
    experts, dtype = expert_count(stages), checks.promote(x.dtype, "float32") if axes else x.dtype
    ids -= layout.first_index(axes, experts)
    x, ids, gates, (up, down) = meshes.vary_together((x, ids, gates, stages))
    if ids.size == 0 or experts == 0:
        return jnp.zeros_like(x, dtype, shape=(len(x), down[0].weight.shape[2]))
    if function is not None:
        halves = [on_tokens(layer, x, None, (branch,), (), ids) for branch in up]
        live = ((ids >= 0) & (ids < experts)).ravel()
        x, up = activate_live_rows(layer.name, function, halves, live), ()
    return on_tokens(layer._replace(out_dtype=dtype), x, gates, up, down, ids)
