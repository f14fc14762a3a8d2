"""Operands as Blackwell's tensor cores read them, in plain JAX. See `cuda/common/swizzle.h`.

A `SWIZZLED` operand is K-major, and has one-byte scales `[R / 128, K / (4 * block), 512]`. Each 512
bytes are an *atom*: the scales of 128 rows by 4 blocks, ordered `[row % 32][row // 32][block]`.

    ragged rows [M, K]       each tile of `tiles.py` has a row of atoms, so groups are padded
    tiles [T, C, 128]        they lie side by side, as one matrix [C, T * 128]
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.formats import F32, Format
from jax_sgmm._src.core.operands import Layout, Operand, Parts
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128, MXFP8
from jax_sgmm._src.core.specs import QuantizeResult, QuantizeSpec

ATOM_ROWS, ATOM_BLOCKS = 128, 4


def native_format(fmt: Format) -> Format:
    """The format of a swizzled result. A `blockwise` scale is exactly four equal ones of MXFP8."""
    return MXFP8 if fmt == BLOCKWISE_1X128 else fmt


def scale_type(fmt: Format, atom_rows: int, k: int) -> jax.ShapeDtypeStruct:
    """The type of the swizzled scales, for `k` elements in each row."""
    native = native_format(fmt)
    assert native.block and native.block[1]
    atoms = ceil_div(k, ATOM_BLOCKS * native.block[1])
    return jax.ShapeDtypeStruct((atom_rows, atoms, ATOM_ROWS * ATOM_BLOCKS), native.scale_dtype)


def marked(operand: Operand) -> Operand:
    """An operand that was made from a quantizer's swizzled result, with its layout and format."""
    assert operand.format is not None
    return replace(operand, format=native_format(operand.format), layout=Layout.SWIZZLED)


def unswizzled(operand: Operand, bounds: jax.Array, is_tiled: bool) -> Operand:
    """The same value as ragged rows or as tiles. Other layouts stay as they are."""
    if operand.layout is not Layout.SWIZZLED:
        return operand
    assert operand.scale is not None and operand.format is not None
    data, (atom_rows, atoms, _) = operand.data, operand.scale.shape
    split = operand.scale.view(jnp.uint8).reshape(atom_rows, atoms, 32, 4, ATOM_BLOCKS)
    scale = split.swapaxes(1, 3).reshape(atom_rows, ATOM_ROWS, atoms * ATOM_BLOCKS)
    if is_tiled:
        scale = lax.collapse(scale, 0, 2)[: len(data)]
        data, scale = (x.reshape(len(x), atoms, -1).swapaxes(0, 1) for x in (data, scale))
    else:
        blocks = operand.format.scale_shape(data.shape)[1]
        scale = tiles.from_tiles(scale.mT, bounds, len(data))[:, :blocks]
    layout = Layout.TILED if is_tiled else Layout.K_MAJOR
    return replace(operand, data=data, scale=scale.view(operand.scale.dtype), layout=layout)


def swizzled_result(
    result: QuantizeResult, spec: QuantizeSpec, bounds: jax.Array
) -> QuantizeResult:
    """What a quantizer gives with `spec.swizzled`, from its `result` without."""
    rowwise, columnwise = result.rowwise, result.columnwise
    if rowwise and spec.rowwise:
        of_tiles = tiles.to_tiles(_scale_bytes(rowwise), bounds).mT
        rowwise = rowwise._replace(scale=_atoms(lax.collapse(of_tiles, 0, 2), spec.rowwise))
    if columnwise and spec.columnwise:
        both = columnwise.data, _scale_bytes(columnwise)
        data, scale = (lax.collapse(stack.swapaxes(0, 1), 1) for stack in both)
        columnwise = Parts(data, _atoms(scale, spec.columnwise), None)
    return result._replace(rowwise=rowwise, columnwise=columnwise)


def _scale_bytes(parts: Parts) -> jax.Array:
    """One byte for each block of the `native_format`."""
    assert parts.scale is not None
    if parts.scale.dtype != F32:
        return parts.scale.view(jnp.uint8)
    exponents = parts.scale.view(jnp.uint32) >> jnp.finfo(F32).nmant
    return jnp.repeat(exponents.astype(jnp.uint8), ATOM_BLOCKS, axis=-1)


def _atoms(matrix: jax.Array, fmt: Format) -> jax.Array:
    rows, blocks = matrix.shape
    padded = jnp.pad(matrix, ((0, -rows % ATOM_ROWS), (0, -blocks % ATOM_BLOCKS)))
    split = padded.reshape(len(padded) // ATOM_ROWS, 4, 32, -1, ATOM_BLOCKS)
    return lax.collapse(split.swapaxes(1, 3), 2).view(native_format(fmt).scale_dtype)
