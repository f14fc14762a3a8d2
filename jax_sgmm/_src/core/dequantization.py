"""The values that quantized operands stand for."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.formats import BF16, E4M3, F32, Block
from jax_sgmm._src.core.operands import Layout, Operand

_HEADROOM = 2.0**16  # above the largest element of any format


def block_extent(block: Block, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a full block in an array of `shape`."""
    rows, columns = shape[-2:]
    return min(block[0], rows), min(block[1] or columns, columns)


def expand_blocks(per_block: jax.Array, block: Block, shape: tuple[int, ...]) -> jax.Array:
    """Repeat each entry over its block of an array of `shape`."""
    height, width = block_extent(block, shape)
    repeated = jnp.repeat(jnp.repeat(per_block, height, axis=-2), width, axis=-1)
    return repeated[..., : shape[-2], : shape[-1]]


def _broadcast_scales(
    operand: Operand, dtype: DTypeLike, bounds: jax.Array | None
) -> list[jax.Array]:
    """The scale and the group scale, where they exist, shaped to broadcast against the data."""
    scales, data = [], operand.data
    if operand.scale is not None:
        assert operand.block is not None
        scales.append(expand_blocks(operand.scale.astype(dtype), operand.block, data.shape))
    if operand.group_scale is not None:
        scale = operand.group_scale.astype(dtype)
        if operand.layout is Layout.TILED and len(scale) > 1:
            assert bounds is not None
            scale = tiles.spread(scale, tiles.tile_bounds(bounds), len(data))
        scales.append(scale[0, :, None] if data.ndim == 2 else scale[:, :, None])
    return scales


def dequantize(
    operand: Operand, dtype: DTypeLike = jnp.float32, bounds: jax.Array | None = None
) -> jax.Array:
    """The operand's value in its own layout, rounded to `dtype`. Tiles need their `bounds`."""
    wide = np.promote_types(jnp.dtype(dtype), F32)
    data, scales = operand.data.astype(wide), _broadcast_scales(operand, wide, bounds)
    value = functools.reduce(operator.mul, scales, data)
    is_small = operand.group_scale is None and (
        operand.scale is None or operand.scale.dtype == E4M3
    )
    if is_small or wide != F32:
        return value.astype(dtype)
    # The scale may overflow before the group scale shrinks it, and quantization may round a finite
    # number up to 2^128. Both stay finite.
    shrunk = functools.reduce(operator.mul, scales, data * (1 / _HEADROOM))
    largest = float(jnp.finfo(BF16 if dtype == BF16 else F32).max)
    rescued = jnp.isinf(value) & (jnp.abs(shrunk) <= 2.0**128 / _HEADROOM)
    return jnp.where(rescued, jnp.clip(shrunk * _HEADROOM, -largest, largest), value).astype(dtype)


def dequantize_with_headroom(
    operand: Operand, dtype: DTypeLike, bounds: jax.Array | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """The value divided by a power of two for each row, and those powers `[..., R, 1]` or None.

    They are 1 unless a row might overflow, which the other operand of a GEMM could make up for.
    """
    data, scales = operand.data.astype(dtype), _broadcast_scales(operand, dtype, bounds)
    if not scales or operand.layout is Layout.MN_MAJOR:
        return functools.reduce(operator.mul, scales, data), None
    if operand.format is not None and operand.format.rule is not None:
        # The library quantized this from float32. It can overflow only where rounding took a
        # value up to 2^128, so clamping is enough.
        largest = np.finfo(dtype).max
        return lax.clamp(-largest, functools.reduce(operator.mul, scales, data), largest), None
    peaks = [jnp.maximum(jnp.abs(scale).max(axis=-1, keepdims=True), 1) for scale in scales]
    large = functools.reduce(operator.mul, peaks) > 2.0**127 / _HEADROOM
    powers = jnp.broadcast_to(jnp.where(large, _HEADROOM, 1).astype(dtype), (*data.shape[:-1], 1))
    return functools.reduce(operator.mul, scales, data / powers), powers
