"""Lossless conversions that bring an operand into a form that the backends multiply quickly."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.dequantization import dequantize
from jax_sgmm._src.core.formats import F32, Format
from jax_sgmm._src.core.operands import Layout, Operand, exact_dtype, movable
from jax_sgmm._src.core.tiles import TILE


def contract_rows(stack: Operand) -> Operand:
    """Convert a quantized stack `[G, R, K]` for a GEMM that contracts R instead of K."""
    group_scale = stack.group_scale
    if group_scale is not None and group_scale.shape[1] > 1:
        return Operand(dequantize(stack), layout=Layout.MN_MAJOR)
    assert stack.format is not None
    if not stack.format.is_packed and stack.block in (None, (TILE, TILE)):
        scale = None if stack.scale is None else stack.scale.mT
        return Operand(stack.data.mT, scale, group_scale, stack.format)
    # The group's scale stays outside, where it cannot spoil an exact bfloat16.
    blocks = dataclasses.replace(stack, group_scale=None)
    return Operand(
        dequantize(blocks, exact_dtype(blocks)), None, group_scale, None, Layout.MN_MAJOR
    )


def split_by_groups(matrix: Operand, bounds: jax.Array) -> Operand:
    """Convert an operand for a K-grouped GEMM, whose contracted axis `bounds` splits."""
    if matrix.layout is not Layout.K_MAJOR:
        return matrix
    if matrix.scale is not None and matrix.scale.shape[1] > 1:
        return Operand(dequantize(matrix, exact_dtype(matrix)).T, layout=Layout.MN_MAJOR)
    group_scale = matrix.group_scale
    if matrix.scale is not None:
        assert matrix.block is not None
        scale = jnp.repeat(matrix.scale.astype(F32), matrix.block[0], axis=0)[: len(matrix.data)].T
        group_scale = scale if group_scale is None else scale * group_scale
    data = tiles.to_tiles(movable(matrix.data).T, bounds)
    return Operand(data, None, group_scale, Format(data.dtype), Layout.TILED)
