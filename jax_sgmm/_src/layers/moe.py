"""Routing tokens through a chain of experts, on one device or a mesh."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmm._src.core import checks, groups, meshes
from jax_sgmm._src.layers import layout, routing
from jax_sgmm._src.layers.chain import Chain, run_chain
from jax_sgmm._src.layers.stages import expert_count

LARGEST_ID = 2**31 - 1


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_moe(
    chain: Chain, axis_name: Any, x: jax.Array, ids: jax.Array, gates: jax.Array, stages: Any
) -> jax.Array:
    ids, (x, gates) = groups.clip_to_int32(ids, -1, LARGEST_ID), meshes.untagged((x, gates))
    mesh = meshes.mesh_of((x, stages))
    rows = NamedSharding(mesh, PartitionSpec(meshes.spec_of(x)[0], None))
    if axis_name is not None or mesh.manual_axes:
        # Routing needs all of this shard's tokens, which any remaining Explicit axes may split.
        x, ids, gates = map(meshes.replicate, (x, ids, gates))
        result = _across_devices(chain, meshes.axes_of(axis_name), x, ids, gates, stages)
        return meshes.reshard(result, mesh, rows.spec)
    found = layout.find_layout(x, stages, chain.formats)
    if found is not None:
        on_shard = functools.partial(_mixture, chain, found.experts)
        return layout.run_on_shards(found, on_shard, (x, ids, gates), stages)
    whole = meshes.left_to_partitioner(functools.partial(_mixture, chain, ()), rows)
    return whole(x, ids, gates, stages)


def _across_devices(
    chain: Chain, axes: tuple[str, ...], x: jax.Array, ids: jax.Array, gates: jax.Array, stages: Any
) -> jax.Array:
    """The layer for this device's tokens, through the experts of all devices along `axes`."""
    if not axes:
        return _mixture(chain, axes, x, ids, gates, stages)
    # JAX cannot lower a reduce-scatter beside Explicit axes, and each transposes to the other.
    whole = NamedSharding(meshes.mesh_of((x, stages)), PartitionSpec(None, None))
    gather, scatter = (
        meshes.left_to_partitioner(functools.partial(collective, axis_name=axes, tiled=True), whole)
        for collective in (lax.all_gather, lax.psum_scatter)
    )
    share = _mixture(chain, axes, gather(x), gather(ids), gather(gates), stages)
    return scatter(share).astype(x.dtype)


def _mixture(
    chain: Chain, axes: tuple[str, ...], x: jax.Array, ids: jax.Array, gates: jax.Array, stages: Any
) -> jax.Array:
    """What this device's experts add to each token, unrounded if others along `axes` add more."""
    experts, dtype = (
        expert_count(stages),
        checks.promote(x.dtype, "float32") if axes else x.dtype,
    )
    ids -= layout.first_index(axes, experts)
    x, ids, gates, stages = meshes.vary_together((x, ids, gates, stages))
    if ids.size == 0:
        return jnp.zeros_like(x, dtype, shape=(len(x), stages[-1][0].weight.shape[2]))
    with jax.named_scope("sort_by_expert"):
        routes, bounds = routing.sort_by_expert(ids, experts)
    with jax.named_scope("dispatch"):
        rows = routing.dispatch(x, routes)
    rows = run_chain(chain, rows, stages, bounds)
    with jax.named_scope("combine"):
        return routing.combine(dtype, meshes.replicate(rows), gates, routes)
