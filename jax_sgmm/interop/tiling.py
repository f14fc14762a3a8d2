"""Building a `Quantized` whose blocks restart at each group of its contracted axis."""

import jax
import jax.numpy as jnp

from jax_sgmm._src.container import Quantized, Structure
from jax_sgmm._src.core import groups, operands, tiles
from jax_sgmm._src.core.formats import F32, Block
from jax_sgmm._src.core.tiles import TILE


def tile_quantized(
    data: jax.Array,
    sizes: jax.Array,
    scale: jax.Array | None = None,
    block: Block | None = None,
    group_scale: jax.Array | None = None,
) -> Quantized:
    """The `Quantized` of shape `[R, K]` for `data` whose K axis `sizes` splits. Nothing is checked.

    With `block=(1, None)`, `scale` is `[G, R]`. With `block=(r, k)`, where k divides 128, it is
    `[ceil(R/r), columns]`, and each group's `ceil(size/k)` columns follow those of the last.
    `group_scale` is `[G]`, and does not go with `k=None`.
    """
    length = data.shape[1]
    bounds = groups.bounds_of(sizes, length)
    tiled = tiles.to_tiles(operands.movable(data).T, bounds)
    if scale is not None and block is not None:
        scale = (
            scale[:, :, None]
            if block[1] is None
            else _tile_scales(scale, block[1], bounds, len(tiled))
        )
    group_scale = None if group_scale is None else group_scale.astype(F32)
    leaves = (tiled, scale, group_scale, bounds[:, 1] - bounds[:, 0])
    return Quantized.tree_unflatten(Structure(block, ragged_length=length), leaves)


def _tile_scales(scale: jax.Array, width: int, bounds: jax.Array, count: int) -> jax.Array:
    """Scale columns as `[count, rows, TILE // width]`, with 1 for blocks that only pad a tile."""
    blocks = -((bounds[:, 0] - bounds[:, 1]) // width)
    ends, tile_bounds = jnp.cumsum(blocks, dtype=jnp.int32), tiles.tile_bounds(bounds)
    facts = jnp.stack([ends - blocks, ends, tile_bounds[:, 0]], axis=1)
    start, end, first_tile = tiles.spread(facts, tile_bounds, count).T[:, :, None]
    tile = jnp.arange(count, dtype=jnp.int32)[:, None] - first_tile
    column = start + tile * (TILE // width) + jnp.arange(TILE // width, dtype=jnp.int32)[None]
    column = jnp.where(column < end, column, scale.shape[1])
    return tiles.take_or_fill(scale.T, column, 1).mT
