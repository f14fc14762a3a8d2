"""The rounds that a layer would take, from its ids alone."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.parallel import Parallel, levels_of
from jax_sgmm._src.layers.parallel import hops
from jax_sgmm._src.layers.parallel.layout import MeshLayout, named_layout, with_typed_tokens


@functools.partial(jax.jit, static_argnums=(0, 1))
def count_rounds(parallel: Parallel, experts: int, ids: jax.Array) -> jax.Array:
    """The rounds for `ids [..., k]`, where each device has `experts`."""
    ids = meshes.untagged(ids)
    layout = with_typed_tokens(named_layout(parallel, ids), ids)
    on_shard = functools.partial(_on_shard, parallel, layout, experts)
    if layout.manual:
        return on_shard(meshes.replicate(ids))
    spec = PartitionSpec(*(axes or None for axes in layout.tokens), None)
    on_shards = jax.shard_map(on_shard, mesh=layout.mesh, in_specs=spec, out_specs=PartitionSpec())
    return on_shards(meshes.reshard(ids, layout.mesh, spec))


def _on_shard(parallel: Parallel, layout: MeshLayout, experts: int, ids: jax.Array) -> jax.Array:
    one = jnp.ones((), jnp.int32)
    if ids.size == 0 or hops.crosses_vmap(layout, ids):
        return one
    ids, _ = meshes.vary_together((ids.reshape(-1, ids.shape[-1]), lax.axis_index(layout.axes)))
    path = hops.plan_path(levels_of(parallel), layout, ids)
    return math.prod(hops.count_parts(path, layout, ids, experts), start=one)
