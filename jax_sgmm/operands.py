"""Lossless conversions that bring an operand into a form that the backends multiply quickly."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm.backends.specs import TILE, Layout, Operand, Parts
from jax_sgmm.backends.xla import tiles
from jax_sgmm.backends.xla.operands import dequantize
from jax_sgmm.recipes import BF16, E2M1, E4M3, E8M0, F32, NARROW_SCALES, Block


def is_plain(operand: Operand) -> bool:
    """Whether the operand is an ordinary array."""
    return operand.data.dtype.itemsize > 1


def _has_narrow_scales(operand: Any) -> bool:
    return operand.scale is None or operand.scale.dtype in NARROW_SCALES


def exact_dtype(operand: Any) -> np.dtype:
    """The narrowest dtype that holds the value of a quantized `Operand` or a `Quantized`."""
    return BF16 if _has_narrow_scales(operand) and operand.group_scale is None else F32


def from_stack(parts: Parts, block: Block | None, layout: Layout = Layout.K_LAST) -> Operand:
    """A stack, whose `group_scale` may be `[G]` or `[G, R]`."""
    factor = parts.group_scale
    factor = factor[:, None] if factor is not None and factor.ndim == 1 else factor
    return Operand(parts.data, parts.scale, factor, block, layout)


def from_rows(parts: Parts, block: Block | None, bounds: jax.Array | None) -> Operand:
    """A matrix with a scalar `group_scale`, or one for each group of rows in `bounds`.

    Without `bounds` there may be one for each row, as in a member that `vmap` took from a stack.
    """
    factor = parts.group_scale
    if factor is not None and (factor.size == 1 or bounds is None):
        factor = factor.reshape(1, factor.size)
    elif factor is not None and bounds is not None:
        factor = per_row(factor, bounds, len(parts.data))[None]
    return Operand(parts.data, parts.scale, factor, block)


def per_row(per_group: jax.Array, bounds: jax.Array, rows: int) -> jax.Array:
    """Each row's entry of `per_group`, and 0 for dead rows."""
    if len(bounds) == 0:
        return jnp.zeros(rows, per_group.dtype)
    return tiles.spread(per_group, bounds, rows)


def from_tiles(parts: Parts, block: Block | None) -> Operand:
    """A matrix quantized along its ragged axis."""
    if block is None or block[1] is not None:
        return from_stack(parts, block, Layout.TILED)
    assert parts.scale is not None
    return Operand(parts.data, None, parts.scale.squeeze(2).astype(F32), None, Layout.TILED)


def movable(data: jax.Array) -> jax.Array:
    """Elements of a whole byte each, which unlike packed ones can be transposed and gathered."""
    return data.astype(E4M3) if data.dtype == E2M1 else data


def contract_rows(stack: Operand) -> Operand:
    """A quantized stack `[G, R, K]`, for a product that contracts R instead of K."""
    factor = stack.group_scale
    if factor is not None and factor.shape[1] > 1:
        return Operand(dequantize(stack), layout=Layout.K_FIRST)
    if stack.data.dtype != E2M1 and stack.block in (None, (TILE, TILE)):
        scale = None if stack.scale is None else stack.scale.mT
        return Operand(stack.data.mT, scale, factor, stack.block)
    # The group's scale stays outside, where it cannot spoil an exact bfloat16.
    blocks = dataclasses.replace(stack, group_scale=None)
    return Operand(dequantize(blocks, exact_dtype(blocks)), None, factor, None, Layout.K_FIRST)


def match_widening(tokens: Operand, weights: Operand) -> Operand:
    """Tokens with power-of-two scales, as E8M0 if the weights will be multiplied in bfloat16."""
    if is_plain(weights):
        widened = weights.data.dtype == BF16
    else:
        fp8_scales = weights.block is None or weights.block[1] in (None, TILE)
        widened = _has_narrow_scales(weights) and (weights.data.dtype == E2M1 or not fp8_scales)
    if not widened or tokens.scale is None or tokens.scale.dtype != F32:
        return tokens
    exponent = tokens.scale.view(jnp.uint32) >> jnp.finfo(F32).nmant
    return dataclasses.replace(tokens, scale=exponent.astype(jnp.uint8).view(E8M0))


def split_by_groups(matrix: Operand, bounds: jax.Array) -> Operand:
    """An operand in a form whose contracted axis `bounds` can split."""
    if matrix.layout is not Layout.K_LAST:
        return matrix
    if matrix.scale is not None and matrix.scale.shape[1] > 1:
        return Operand(dequantize(matrix, exact_dtype(matrix)).T, layout=Layout.K_FIRST)
    factor = matrix.group_scale
    if matrix.scale is not None:
        assert matrix.block is not None
        scale = jnp.repeat(matrix.scale.astype(F32), matrix.block[0], axis=0)[: len(matrix.data)].T
        factor = scale if factor is None else scale * factor
    return Operand(tiles.to_tiles(movable(matrix.data).T, bounds), None, factor, None, Layout.TILED)
