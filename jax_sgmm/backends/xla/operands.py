"""The values that quantized operands stand for."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_sgmm.backends.specs import Layout, Operand
from jax_sgmm.backends.xla import tiles
from jax_sgmm.recipes import Block


def block_extent(block: Block, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a full block in an array of `shape`."""
    rows, columns = shape[-2:]
    return min(block[0], rows), min(block[1] or columns, columns)


def expand_blocks(per_block: jax.Array, block: Block, shape: tuple[int, ...]) -> jax.Array:
    """Repeat each entry over its block of an array of `shape`."""
    height, width = block_extent(block, shape)
    repeated = jnp.repeat(jnp.repeat(per_block, height, axis=-2), width, axis=-1)
    return repeated[..., : shape[-2], : shape[-1]]


def dequantize(
    operand: Operand, dtype: DTypeLike = jnp.float32, bounds: jax.Array | None = None
) -> jax.Array:
    """The operand's value in its own layout, computed in `dtype`. Tiles need their `bounds`."""
    value = operand.data.astype(dtype)
    if operand.scale is not None:
        assert operand.block is not None
        value *= expand_blocks(operand.scale.astype(dtype), operand.block, value.shape)
    if operand.group_scale is None:
        return value
    factor = operand.group_scale.astype(dtype)
    if operand.layout is Layout.TILED and len(factor) > 1:
        assert bounds is not None
        factor = tiles.spread(factor, tiles.tile_bounds(bounds), len(value))
    return value * (factor[0, :, None] if value.ndim == 2 else factor[:, :, None])
