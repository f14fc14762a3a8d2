"""The grouped GEMMs, as a loop over the groups that have rows and a loop over their tiles."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmm._src.backends.xla import scales
from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.collectives import varying_axes
from jax_sgmm._src.core.dequantization import dequantize_with_headroom
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.specs import GemmInputs, GemmSpec
from jax_sgmm._src.core.tiles import TILE

GroupStep = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
TileStep = Callable[[jax.Array, jax.Array], jax.Array]
Value = tuple[jax.Array, jax.Array | None]  # `[R, K]`, and what each row must be multiplied by


def _accumulator_dtype(a: Operand, b: Operand, spec: GemmSpec) -> np.dtype:
    wide = np.dtype(np.float64)
    return wide if wide in (a.data.dtype, b.data.dtype, spec.out_dtype) else F32


def _tile_height(rows: int, groups: int) -> int:
    """The rows of a tile: about half an average group, so that last tiles waste little."""
    return int(np.clip(1 << (rows // groups // 4).bit_length(), 16, 512))


def _zeros(shape: tuple[int, ...], dtype: np.dtype, *operands: object) -> jax.Array:
    """A zero accumulator, which inside `shard_map` varies as `operands` do."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(operands)))
    zeros = jnp.zeros(shape, dtype)
    return lax.pcast(zeros, tuple(axes), to="varying") if axes else zeros


def _index(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[index]`. Each handling of a negative index would be a kernel to compile."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _rows_from(matrix: jax.Array, first: jax.Array, count: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(matrix, first, count, allow_negative_indices=False)


def _for_each_group(bounds: jax.Array, step: GroupStep, result: jax.Array) -> jax.Array:
    """`result = step(group, start, end, result)` for each group that has rows, in order."""
    filled = jnp.cumsum(bounds[:, 1] > bounds[:, 0], dtype=jnp.int32)
    groups = tiles.edges_passed(filled, len(bounds))

    def visit(position: jax.Array, result: jax.Array) -> jax.Array:
        group = _index(groups, position)
        return step(group, _index(bounds[:, 0], group), _index(bounds[:, 1], group), result)

    return lax.fori_loop(jnp.zeros_like(filled[-1]), filled[-1], visit, result)


def _for_each_tile(
    start: jax.Array, end: jax.Array, height: int, step: TileStep, result: jax.Array
) -> jax.Array:
    """`result = step(first_row, result)` for each tile of the rows from `start` to `end`."""
    return lax.while_loop(
        lambda state: state[0] < end,
        lambda state: (state[0] + height, step(*state)),
        (start, result),
    )[1]


def _zero_from(count: jax.Array, rows: jax.Array) -> jax.Array:
    """`rows` with zeros in all but the first `count`."""
    is_kept = lax.broadcasted_iota(jnp.int32, rows.shape, 0) < count
    return lax.select(is_kept, rows, lax.full_like(rows, 0))


def _matrix_of(stack: Operand, group: jax.Array) -> Operand:
    data, scale, group_scale = _index(stack.data, group), stack.scale, stack.group_scale
    if group_scale is not None and len(group_scale) > 1:
        group_scale = _rows_from(group_scale, group, 1)
    scale = None if scale is None else _index(scale, group)
    return dataclasses.replace(stack, data=data, scale=scale, group_scale=group_scale)


def _padded_value(matrix: Operand, dtype: np.dtype, height: int) -> Value:
    """A dequantized matrix with a tile of zero rows after it, so that no slice is clamped."""
    value = dequantize_with_headroom(matrix, dtype)
    padding = [(0, height, 0), (0, 0, 0)]
    return jax.tree.map(lambda array: lax.pad(array, np.zeros((), dtype), padding), value)


def _matmul(left: Value, right: Value) -> jax.Array:
    """`left @ right.T`."""
    product = lax.dot(left[0], right[0].T, precision=lax.Precision.HIGHEST)
    product = product if left[1] is None else product * left[1]
    return product if right[1] is None else product * right[1].T


def _finish(result: jax.Array, add_to: jax.Array | None, spec: GemmSpec) -> jax.Array:
    if add_to is not None:
        result += add_to.astype(result.dtype)
    if result.dtype == F32:
        result = scales.round_to(result, np.dtype(spec.out_dtype))
    return result.astype(spec.out_dtype)


def m_grouped_gemm(inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    """See `Backend.m_grouped_gemm`."""
    a, b, bounds, bias = inputs.a, inputs.b, inputs.bounds, inputs.bias
    dtype = _accumulator_dtype(a, b, spec)
    rows, columns = len(a.data), b.data.shape[1 if b.layout is Layout.K_MAJOR else 2]
    height = _tile_height(rows, len(bounds))
    left = _padded_value(a, dtype, height)

    def multiply_group(
        group: jax.Array, start: jax.Array, end: jax.Array, result: jax.Array
    ) -> jax.Array:
        weight = dequantize_with_headroom(_matrix_of(b, group), dtype)
        weight = weight if b.layout is Layout.K_MAJOR else (weight[0].T, None)

        def multiply_tile(first: jax.Array, result: jax.Array) -> jax.Array:
            tile = functools.partial(_rows_from, first=first, count=height)
            product = _matmul(jax.tree.map(tile, left), weight)
            if bias is not None:
                product += _index(bias, group).astype(dtype)
            # The zeros may land on later groups, which then overwrite them.
            return lax.dynamic_update_slice_in_dim(
                result, _zero_from(end - first, product), first, 0, allow_negative_indices=False
            )

        return _for_each_tile(start, end, height, multiply_tile, result)

    result = _zeros((rows + height, columns), dtype, a, b, bounds, bias)
    return _finish(_for_each_group(bounds, multiply_group, result)[:rows], inputs.add_to, spec)


def _tile_reader(
    operand: Operand, bounds: jax.Array, dtype: np.dtype, height: int
) -> Callable[[jax.Array, jax.Array, jax.Array], Value]:
    """A function from a group, one of its rows and its end to `[R, height]` values from there."""
    if operand.layout is Layout.TILED:
        stack = dequantize_with_headroom(operand, dtype, bounds)

        def read_tile(group: jax.Array, first: jax.Array, _: jax.Array) -> Value:
            tile = lax.div(first, np.int32(TILE)) + group
            return jax.tree.map(lambda x: _index(x, tile), stack)

        return read_tile
    matrix, _ = _padded_value(operand, dtype, height)
    return lambda _, first, end: (
        _zero_from(end - first, _rows_from(matrix, first, height)).T,
        None,
    )


def k_grouped_gemm(inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    """See `Backend.k_grouped_gemm`."""
    a, b, bounds, bias = inputs.a, inputs.b, inputs.bounds, inputs.bias
    dtype = _accumulator_dtype(a, b, spec)
    tiled = Layout.TILED in (a.layout, b.layout)
    height = TILE if tiled else _tile_height(len(a.data), len(bounds))
    left, right = (_tile_reader(operand, bounds, dtype, height) for operand in (a, b))
    shape = (a.data.shape[1], b.data.shape[1])

    def multiply_group(
        group: jax.Array, start: jax.Array, end: jax.Array, result: jax.Array
    ) -> jax.Array:
        def add_tile(first: jax.Array, total: jax.Array) -> jax.Array:
            return total + _matmul(left(group, first, end), right(group, first, end))

        total = _for_each_tile(start, end, height, add_tile, _zeros(shape, dtype, a, b, bounds))
        return lax.dynamic_update_index_in_dim(
            result, total, group, 0, allow_negative_indices=False
        )

    zeros = _zeros((len(bounds), *shape), dtype, a, b, bounds)
    result = _for_each_group(bounds, multiply_group, zeros)
    return _finish(
        result if bias is None else result + bias[:, None].astype(dtype), inputs.add_to, spec
    )


def transposed_gemm(inputs: GemmInputs, spec: GemmSpec) -> None:
    """See `Backend.transposed_gemm`. XLA multiplies only converted weights."""
