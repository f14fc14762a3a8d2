"""Conversions of a GEMM's operands, and the alignment that the kernels need."""

import enum
import math
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends.cuda.ffi import pad_axis
from jax_sgmm._src.core.arithmetic import ceil_div, round_up
from jax_sgmm._src.core.dequantization import dequantize
from jax_sgmm._src.core.formats import BF16, E8M0, F32, INT4, Format
from jax_sgmm._src.core.operands import Layout, Operand

PROMOTION_K = 128
LARGEST_BLOCK = 1 << 16


class Conversion(enum.Enum):
    """What is done to an operand. Only `TWO_PLANES` loses precision: it keeps 16 bits."""

    KEEP = "as stored"
    ROW_SCALES = "float32 scales for 1x128 blocks"
    TILE_SCALES = "float32 scales for 128x128 blocks"
    E8M0_SCALES = "float32 scales that are powers of two, as E8M0"
    UPCAST = "upcast to bfloat16"
    TWO_PLANES = "split into two bfloat16 planes"
    THREE_PLANES = "split into three bfloat16 planes"

    @property
    def planes(self) -> int:
        """How many operands it stacks, which add up to the value."""
        return {Conversion.TWO_PLANES: 2, Conversion.THREE_PLANES: 3}.get(self, 1)


def normalize(operand: Operand) -> Operand:
    """`operand` as a stack, with any scale that spans K moved into `group_scale`."""
    return _fold_into_group_scale(_as_stack(operand))


def convert(
    a: Operand, b: Operand, conversions: tuple[Conversion, Conversion], m_grouped: bool
) -> tuple[Operand, Operand]:
    """Two normalized operands after their `conversions`, padded for the kernels."""
    a, b = map(_with_simple_blocks, map(_converted, (a, b), conversions))
    if is_transposed(b):  # padding would copy the weights
        return a, replace(b, group_scale=pad_group_vector(b.group_scale, b.data.shape[1]))
    if m_grouped:
        multiple = max(_alignment(each) for each in (a, b) if each.layout is Layout.K_MAJOR)
        a, b = _pad_k(a, multiple), _pad_k(b, multiple)
    return _pad_rows(a), _pad_rows(b)


def _converted(operand: Operand, conversion: Conversion) -> Operand:
    match conversion:
        case Conversion.KEEP:
            return operand
        case Conversion.ROW_SCALES:
            return _reblock(operand, 1)
        case Conversion.TILE_SCALES:
            return _reblock(operand, 128)
        case Conversion.E8M0_SCALES:
            return _with_e8m0_scales(operand)
        case Conversion.UPCAST:
            return _upcast(operand, jnp.bfloat16)
        case Conversion.TWO_PLANES | Conversion.THREE_PLANES:
            return _split_into_planes(operand, conversion.planes)


def _with_e8m0_scales(tokens: Operand) -> Operand:
    assert tokens.scale is not None and tokens.format is not None
    exponent = tokens.scale.view(jnp.uint32) >> jnp.finfo(F32).nmant
    scale = exponent.astype(jnp.uint8).view(E8M0)
    return replace(tokens, scale=scale, format=tokens.format._replace(scale_dtype=E8M0))


def is_transposed(weights: Operand) -> bool:
    """Whether a GEMM contracts quantized weights across their stored rows."""
    return weights.layout is Layout.MN_MAJOR and not weights.is_plain


def rows_of(operand: Operand) -> int:
    """The length of the axis that is not contracted."""
    return operand.data.shape[-1 if operand.layout is Layout.MN_MAJOR else -2]


def pad_group_vector(vector: jax.Array | None, rows: int) -> jax.Array | None:
    """A `[G or 1, R or 1]` group scale or bias in float32, padded to `rows`."""
    if vector is None:
        return None
    vector = vector.astype(jnp.float32)
    return vector if vector.shape[1] == 1 else pad_axis(vector, 1, rows)


def _as_stack(operand: Operand) -> Operand:
    if operand.data.ndim == 3:
        return operand
    scale = None if operand.scale is None else operand.scale[None]
    return replace(operand, data=operand.data[None], scale=scale)


def _block(operand: Operand) -> tuple[int, int]:
    assert operand.block is not None and operand.block[1] is not None
    return operand.block[0], operand.block[1]


def _fold_into_group_scale(operand: Operand) -> Operand:
    """Move scales that span all of K into `group_scale`, which the epilogue applies."""
    if operand.format is None or not operand.format.scale_spans_k:
        return operand
    assert operand.scale is not None and operand.block is not None
    rows = operand.data.shape[1]
    group_scale = _repeat(operand.scale[..., 0].astype(F32), 1, operand.block[0], rows)
    if operand.group_scale is not None:
        group_scale *= operand.group_scale
    return replace(
        operand, scale=None, format=operand.format.without_scales(), group_scale=group_scale
    )


def _repeat(scale: jax.Array, axis: int, times: int, count: int) -> jax.Array:
    repeated = jnp.repeat(scale, min(times, count), axis) if times > 1 else scale
    return jax.lax.slice_in_dim(repeated, 0, count, axis=axis)


def _reblock(operand: Operand, rows: int, k: int = PROMOTION_K) -> Operand:
    """The same value, with float32 scales for blocks that divide the ones it has."""
    assert operand.format is not None
    fmt = Format(operand.format.element, (rows, k), F32)
    batch, height, width = operand.data.shape
    shape = (batch, ceil_div(height, rows), ceil_div(width, k))
    if operand.scale is None:
        return replace(operand, scale=jnp.ones(shape, F32), format=fmt)
    old_rows, old_k = _block(operand)
    if (old_rows, old_k, operand.scale.dtype) == (rows, k, F32):
        return replace(operand, format=fmt)
    scale = _repeat(operand.scale.astype(F32), 1, old_rows // rows, shape[1])
    scale = _repeat(scale, 2, old_k // k, shape[2])
    return replace(operand, scale=scale, format=fmt)


def _upcast(operand: Operand, dtype: jax.typing.DTypeLike) -> Operand:
    if operand.data.dtype == dtype:
        return operand
    value = dequantize(replace(operand, group_scale=None), dtype)
    return replace(operand, data=value, scale=None, format=None)


def _split_into_planes(operand: Operand, count: int) -> Operand:
    """Each plane is the rounded remainder of those before. An infinity goes to the last."""
    operand, largest = _upcast(operand, F32), float(jnp.finfo(BF16).max)
    remainder, planes = operand.data, list[jax.Array]()
    for _ in range(count - 1):
        # XLA may leave out a cast and its inverse, but not this.
        plane = jax.lax.reduce_precision(jnp.clip(remainder, -largest, largest), 8, 7)
        remainder, planes = remainder - plane, [*planes, plane]
    return replace(operand, data=jnp.concatenate([x.astype(BF16) for x in (*planes, remainder)]))


def _with_simple_blocks(operand: Operand) -> Operand:
    """Reblock to sides that are powers of two, at least 16 along K, as the kernels index them."""
    if (fmt := operand.format) is None or fmt.block is None:
        return operand
    rows, k = (math.gcd(side, LARGEST_BLOCK) for side in _block(operand))
    if k < 16:
        return _upcast(operand, F32)
    takes_scales = fmt.scale_dtype == F32 or fmt.fits_bfloat16 or fmt.element == INT4
    if (rows, k) == fmt.block and takes_scales:
        return operand
    return _reblock(operand, rows, k)


def _alignment(operand: Operand) -> int:
    """The multiple that a contiguous axis needs: 8 elements, and 16 bytes for TMA."""
    return 8 if operand.format is None else 128 // operand.format.bits


def _pad_k(operand: Operand, multiple: int) -> Operand:
    axis = 1 if operand.layout is Layout.MN_MAJOR else 2
    k = round_up(operand.data.shape[axis], multiple)
    scale = operand.scale
    if scale is not None and operand.layout is not Layout.SWIZZLED:  # those are padded already
        scale = pad_axis(scale, 2, ceil_div(k, _block(operand)[1]))
    return replace(operand, data=pad_axis(operand.data, axis, k), scale=scale)


def _pad_rows(operand: Operand) -> Operand:
    if operand.layout is Layout.MN_MAJOR:
        rows = round_up(rows_of(operand), _alignment(operand))
        operand = replace(operand, data=pad_axis(operand.data, 2, rows))
    return replace(operand, group_scale=pad_group_vector(operand.group_scale, rows_of(operand)))
