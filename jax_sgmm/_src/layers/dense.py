"""Running a chain on rows that are sorted by expert, on one device or a mesh."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_sgmm._src.core import groups, meshes
from jax_sgmm._src.layers import layout
from jax_sgmm._src.layers.chain import Chain, run_chain
from jax_sgmm._src.layers.stages import Stage, expert_count


@functools.partial(jax.jit, static_argnums=0)
def run_dense(
    chain: Chain,
    x: jax.Array,
    stages: tuple[Stage, ...],
    sizes: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    x = meshes.untagged(x)
    bounds = groups.bounds_of(sizes, len(x), offset, expert_count(stages))
    found = layout.find_layout(x, stages, chain.formats)
    if found is None:
        return run_chain(chain, x, stages, bounds)

    def on_shard(x: jax.Array, experts: Any) -> jax.Array:
        stages, bounds = experts
        own = jnp.clip(bounds - layout.first_index(found.rows, len(x)), 0, len(x))
        return run_chain(chain, x, stages, own)

    return layout.run_on_shards(found, on_shard, (x,), (stages, bounds))
