"""Lossless conversions that bring an operand into a form that the backends multiply quickly."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.dequantization import dequantize
from jax_sgmm._src.core.formats import BF16, E2M1, E8M0, F32
from jax_sgmm._src.core.operands import (
    Layout,
    Operand,
    _has_narrow_scales,
    exact_dtype,
    is_plain,
    movable,
)
from jax_sgmm._src.core.tiles import TILE


def contract_rows(stack: Operand) -> Operand:
    """Convert a quantized stack `[G, R, K]` for a GEMM that contracts R instead of K."""
    group_scale = stack.group_scale
    if group_scale is not None and group_scale.shape[1] > 1:
        return Operand(dequantize(stack), layout=Layout.MN_MAJOR)
    if stack.data.dtype != E2M1 and stack.block in (None, (TILE, TILE)):
        scale = None if stack.scale is None else stack.scale.mT
        return Operand(stack.data.mT, scale, group_scale, stack.block)
    # The group's scale stays outside, where it cannot spoil an exact bfloat16.
    blocks = dataclasses.replace(stack, group_scale=None)
    return Operand(
        dequantize(blocks, exact_dtype(blocks)), None, group_scale, None, Layout.MN_MAJOR
    )


def match_upcast(tokens: Operand, weights: Operand) -> Operand:
    """Store the tokens' power-of-two scales as E8M0, if the weights will be upcast to bfloat16."""
    if is_plain(weights):
        upcast = weights.data.dtype == BF16
    else:
        fp8_scales = weights.block is None or weights.block[1] in (None, TILE)
        upcast = _has_narrow_scales(weights) and (weights.data.dtype == E2M1 or not fp8_scales)
    if not upcast or tokens.scale is None or tokens.scale.dtype != F32:
        return tokens
    exponent = tokens.scale.view(jnp.uint32) >> jnp.finfo(F32).nmant
    return dataclasses.replace(tokens, scale=exponent.astype(jnp.uint8).view(E8M0))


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
    return Operand(
        tiles.to_tiles(movable(matrix.data).T, bounds), None, group_scale, None, Layout.TILED
    )
