"""Brings a product's operands into the formats and alignment that the kernels read."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_sgmm.backends.cuda.extension import pad_axis, round_up
from jax_sgmm.backends.specs import Layout, Operand
from jax_sgmm.backends.xla.operands import dequantize
from jax_sgmm.recipes import E2M1, E4M3, E5M2, E8M0, F32, NARROW_SCALES

PROMOTION_DEPTH = 128
LARGEST_BLOCK = 1 << 16
# The kernel widens a weight anew for every 128 rows. From this many a group, one pass is cheaper.
ROWS_THAT_REPAY_WIDENING = 1536


def prepare(a: Operand, b: Operand, ragged_rows: bool) -> tuple[Operand, Operand]:
    """Both operands as aligned stacks, in the formats of the fastest kernel that is exact."""
    a, b = _split_outer_scale(_as_stack(a)), _split_outer_scale(_as_stack(b))
    if _promotes(a) and _promotes(b):
        if a.scale is not None or b.scale is not None:
            a, b = _reblock(a, 1), _reblock(b, _shared_rows(b))
    elif _fits_bfloat16(a) and _fits_bfloat16(b):
        b = b if ragged_rows and _widens_in_kernel(a, b) else _widen(b, jnp.bfloat16)
        a = _widen(a, jnp.bfloat16)
    a, b = _with_simple_blocks(a), _with_simple_blocks(b)
    if ragged_rows:
        multiple = max(_alignment(each) for each in (a, b) if each.layout is Layout.K_LAST)
        a, b = _pad_depth(a, multiple), _pad_depth(b, multiple)
    return _pad_lines(a), _pad_lines(b)


def lines_of(operand: Operand) -> int:
    """The length of the axis that is not contracted."""
    return operand.data.shape[-1 if operand.layout is Layout.K_FIRST else -2]


def pad_terms(terms: jax.Array | None, lines: int) -> jax.Array | None:
    """A `[G or 1, R or 1]` factor or bias, for an operand that was padded to `lines`."""
    if terms is None:
        return None
    terms = terms.astype(jnp.float32)
    return terms if terms.shape[1] == 1 else pad_axis(terms, 1, lines)


def _as_stack(operand: Operand) -> Operand:
    if operand.data.ndim == 3:
        return operand
    scale = None if operand.scale is None else operand.scale[None]
    return replace(operand, data=operand.data[None], scale=scale)


def _block(operand: Operand) -> tuple[int, int]:
    assert operand.block is not None and operand.block[1] is not None
    return operand.block[0], operand.block[1]


def _split_outer_scale(operand: Operand) -> Operand:
    """Scales that span the whole contraction join `group_scale`, which the epilogue applies."""
    if operand.scale is None or operand.block is None or operand.block[1] is not None:
        return operand
    factor = _repeat(operand.scale[..., 0].astype(F32), 1, operand.block[0], lines_of(operand))
    if operand.group_scale is not None:
        factor *= operand.group_scale
    return replace(operand, scale=None, block=None, group_scale=factor)


def _repeat(scale: jax.Array, axis: int, times: int, count: int) -> jax.Array:
    repeated = jnp.repeat(scale, min(times, count), axis) if times > 1 else scale
    return jax.lax.slice_in_dim(repeated, 0, count, axis=axis)


def _promotes(operand: Operand) -> bool:
    """Whether its scales can be applied to the FP8 tensor cores' partial sums."""
    is_fp8 = operand.data.dtype in (E4M3, E5M2)
    return is_fp8 and (operand.scale is None or _block(operand)[1] % PROMOTION_DEPTH == 0)


def _shared_rows(b: Operand) -> int:
    """One scale for a whole tile of `b` is cheaper than one for each of its columns."""
    return 128 if b.scale is None or _block(b)[0] % 128 == 0 else 1


def _reblock(operand: Operand, rows: int, depth: int = PROMOTION_DEPTH) -> Operand:
    """The same value, with float32 scales for blocks that divide the ones it has."""
    members, height, width = operand.data.shape
    shape = (members, -(-height // rows), -(-width // depth))
    if operand.scale is None:
        return replace(operand, scale=jnp.ones(shape, F32), block=(rows, depth))
    old_rows, old_depth = _block(operand)
    scale = _repeat(operand.scale.astype(F32), 1, old_rows // rows, shape[1])
    scale = _repeat(scale, 2, old_depth // depth, shape[2])
    return replace(operand, scale=scale, block=(rows, depth))


def _fits_bfloat16(operand: Operand) -> bool:
    if operand.scale is not None:
        return operand.scale.dtype in NARROW_SCALES
    return operand.data.dtype in (jnp.bfloat16, E4M3, E5M2, E2M1)


def _widens_in_kernel(a: Operand, b: Operand) -> bool:
    """Plain tokens mean serving, where a widened copy of the weights might not even fit."""
    many_rows = lines_of(a) >= ROWS_THAT_REPAY_WIDENING * len(b.data)
    if b.scale is None or (many_rows and a.scale is not None):
        return False
    is_nvfp4 = (b.data.dtype, b.scale.dtype, b.block) == (E2M1, E4M3, (1, 16))
    return is_nvfp4 or (b.scale.dtype, b.block) == (E8M0, (1, 32))


def _widen(operand: Operand, dtype: jax.typing.DTypeLike) -> Operand:
    if operand.data.dtype == dtype:
        return operand
    value = dequantize(replace(operand, group_scale=None)).astype(dtype)
    return replace(operand, data=value, scale=None, block=None)


def _with_simple_blocks(operand: Operand) -> Operand:
    """The kernels index scales by shifting, and take 16 elements at a time."""
    if operand.scale is None:
        return operand
    rows, depth = (math.gcd(side, LARGEST_BLOCK) for side in _block(operand))
    if depth < 16:
        return _widen(operand, F32)
    if (rows, depth) == operand.block and operand.scale.dtype in (F32, *NARROW_SCALES):
        return operand
    return _reblock(operand, rows, depth)


def _alignment(operand: Operand) -> int:
    """Eight elements, and the 16 bytes that bulk copies need."""
    return max(8, 128 // jnp.finfo(operand.data.dtype).bits)


def _pad_depth(operand: Operand, multiple: int) -> Operand:
    axis = 1 if operand.layout is Layout.K_FIRST else 2
    depth = round_up(operand.data.shape[axis], multiple)
    scale = operand.scale
    if scale is not None:
        scale = pad_axis(scale, 2, -(-depth // _block(operand)[1]))
    return replace(operand, data=pad_axis(operand.data, axis, depth), scale=scale)


def _pad_lines(operand: Operand) -> Operand:
    if operand.layout is Layout.K_FIRST:
        lines = round_up(lines_of(operand), _alignment(operand))
        operand = replace(operand, data=pad_axis(operand.data, 2, lines))
    return replace(operand, group_scale=pad_terms(operand.group_scale, lines_of(operand)))
