"""Groups that consist of several runs of rows, one for each member of a `vmap` with shared weights.

Their bounds are `[G, 2 * B]`: the start and the end of each of a group's B runs, which follow one
another. The runs are quantized apart, as groups of their own, and multiplied as one group.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.formats import F32, Format
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.tiles import TILE


def count(bounds: jax.Array) -> int:
    """How many runs each group has."""
    return bounds.shape[1] // 2


def each(bounds: jax.Array) -> jax.Array:
    """The bounds `[G * B, 2]` of the runs."""
    return bounds if count(bounds) == 1 else bounds.reshape(-1, 2)


def merged(bounds: jax.Array) -> jax.Array:
    """The bounds `[G, 2]` of the groups."""
    return bounds if count(bounds) == 1 else jnp.stack([bounds[:, 0], bounds[:, -1]], axis=1)


def merged_along_k(a: Operand, b: Operand, bounds: jax.Array) -> tuple[Operand, Operand, jax.Array]:
    """The operands and bounds of a K-grouped GEMM that adds up each group's runs.

    Either both operands are plain, or both are tiled run by run, with zeros in the unused tiles.
    """
    if count(bounds) == 1 or a.layout is not Layout.TILED:
        return a, b, merged(bounds)
    of_runs = tiles.tile_bounds(each(bounds))

    def scale_each_tile(operand: Operand) -> Operand:
        if operand.group_scale is None:
            return operand
        scale = tiles.spread(operand.group_scale, of_runs, len(operand.data))
        scale = jnp.broadcast_to(scale, operand.data.shape[:2])[:, :, None]
        fmt = Format(operand.data.dtype, (1, TILE), F32)
        return dataclasses.replace(operand, scale=scale, group_scale=None, format=fmt)

    # These rows are those that give each group the tiles of its runs.
    group = jnp.arange(len(bounds), dtype=jnp.int32)[:, None]
    spans = (merged(of_runs.reshape(bounds.shape)) - group) * TILE
    return scale_each_tile(a), scale_each_tile(b), spans
