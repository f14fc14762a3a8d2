"""Indexing between the rows of a ragged matrix, its groups and its tiles.

`bounds` is int32 `[G, 2]`: each group's first row and the row after its last. Groups lie in order
inside the matrix and never overlap, but there may be dead rows before, between and after them.

A matrix `[M, C]` quantized along its ragged axis is *tiled*: a stack `[M // TILE + G, C, TILE]` of
transposed runs of `TILE` rows. Group g starts at tile `start // TILE + g`, which needs no running
sum, and zeros fill its last tile. Each tile is scaled like any other matrix of a stack.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmm._src.core import meshes

TILE = 128

# Up to here, comparing with every edge is as quick as a binary search, and compiles faster.
_FEW_EDGES = 32


def tile_count(rows: int, groups: int) -> int:
    """The length of the stack that holds a ragged matrix, whatever the sizes of its groups."""
    return rows // TILE + groups


def tile_bounds(bounds: jax.Array) -> jax.Array:
    """Each group's first tile and the tile after its last, as `[G, 2]`."""
    start, end = bounds[:, 0], bounds[:, 1]
    tile = np.int32(TILE)  # `lax.div` compiles sooner than `//`, and no operand is negative
    first = lax.div(start, tile) + jnp.arange(len(bounds), dtype=jnp.int32)
    return jnp.stack([first, first + lax.div(end - start + tile - 1, tile)], axis=1)


def edges_passed(edges: jax.Array, count: int) -> jax.Array:
    """For each position below `count`, how many of the sorted `edges` lie at or before it."""
    positions = jnp.arange(count, dtype=jnp.int32)
    if len(edges) <= _FEW_EDGES:
        return (edges[None] <= positions[:, None]).sum(axis=1, dtype=jnp.int32)
    return jnp.searchsorted(edges, positions, side="right", method="scan_unrolled")


def owners(bounds: jax.Array, count: int) -> jax.Array:
    """The group of each of `count` rows or tiles, or G for one in no group."""
    passed = edges_passed(bounds.ravel(), count)  # odd between a start and its end
    return jnp.where(passed & 1, passed >> 1, len(bounds))


def take_or_fill(values: jax.Array, index: jax.Array, fill: float) -> jax.Array:
    """`values[index]`, with `fill` past the end. No index leaves the array, as `checkify` asks."""
    if len(values) == 0:
        return jnp.full((*index.shape, *values.shape[1:]), fill, values.dtype)
    taken = meshes.take(values, jnp.clip(index, 0, len(values) - 1))
    inside = jnp.expand_dims(index < len(values), range(index.ndim, taken.ndim))
    return jnp.where(inside, taken, jnp.full_like(taken, fill))


def take_or_zero(values: jax.Array, index: jax.Array) -> jax.Array:
    """`values[index]`, with zeros where the index is past the end."""
    return take_or_fill(values, index, 0)


def spread(per_group: jax.Array, bounds: jax.Array, count: int) -> jax.Array:
    """`per_group[g]` for each row or tile of group g, and zeros for those in no group."""
    return take_or_zero(per_group, owners(bounds, count))


def zero_dead_rows(matrix: jax.Array, bounds: jax.Array) -> jax.Array:
    """`matrix` with zeros in the rows of no group, whatever they held."""
    live = owners(bounds, len(matrix)) < len(bounds)
    return jnp.where(live[:, None], matrix, jnp.zeros_like(matrix))


def to_tiles(matrix: jax.Array, bounds: jax.Array) -> jax.Array:
    """A matrix `[M, C]` as `[tiles, C, TILE]`, with zeros wherever no row lands."""
    count = tile_count(len(matrix), len(bounds))
    tiles = tile_bounds(bounds)
    start, end, first = spread(jnp.column_stack([bounds, tiles[:, 0]]), tiles, count).T
    first_row = start + (jnp.arange(count, dtype=jnp.int32) - first) * TILE
    row = first_row[:, None] + jnp.arange(TILE, dtype=jnp.int32)[None]
    return take_or_zero(matrix, jnp.where(row < end[:, None], row, len(matrix))).mT


def from_tiles(tiles: jax.Array, bounds: jax.Array, rows: int) -> jax.Array:
    """The matrix `[rows, C]` that `tiles` holds, with zeros in dead rows."""
    slots = tiles.mT.reshape(len(tiles) * TILE, tiles.shape[1])
    group = owners(bounds, rows)
    shift = take_or_zero(tile_bounds(bounds)[:, 0] * TILE - bounds[:, 0], group)
    slot = jnp.arange(rows, dtype=jnp.int32) + shift
    return take_or_zero(slots, jnp.where(group < len(bounds), slot, len(slots)))


def reduce_tiles(
    combine: Callable[[jax.Array, jax.Array], jax.Array], per_tile: jax.Array, bounds: jax.Array
) -> jax.Array:
    """Fold `[tiles, C]` into `[G, C]`, from zero and in order: a scatter would use atomics."""
    tiles = tile_bounds(bounds)
    first, after = tiles[:, 0], tiles[:, 1]
    restarts = spread(first, tiles, len(per_tile)) == jnp.arange(len(per_tile), dtype=jnp.int32)

    def step(total: jax.Array, tile: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        value, restart = tile
        total = jnp.where(restart, value, combine(total, value))
        return total, total

    _, totals = lax.scan(step, jnp.zeros_like(per_tile[0]), (per_tile, restarts))
    return take_or_zero(totals, jnp.where(after > first, after - 1, len(totals)))
