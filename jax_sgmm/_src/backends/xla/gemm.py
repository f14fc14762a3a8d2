"""The grouped GEMMs, as a loop over the groups that have rows and a loop over their tiles."""

import dataclasses
from collections.abc import Callable
from typing import Any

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

Step = Callable[[jax.Array, jax.Array], jax.Array]
Value = tuple[jax.Array, jax.Array | None]  # `[R, K]`, and what each row must be multiplied by


def _accumulator_dtype(a: Operand, b: Operand, spec: GemmSpec) -> np.dtype:
    wide = np.dtype(np.float64)
    return wide if wide in (a.data.dtype, b.data.dtype, spec.out_dtype) else F32


def _tile_height(rows: int, groups: int) -> int:
    """The rows of a tile: about half an average group, so that last tiles waste little."""
    return int(np.clip(1 << (rows // groups // 4).bit_length(), 16, 512))


def _zeros(shape: tuple[int, ...], dtype: np.dtype, *operands: Any) -> jax.Array:
    """A zero accumulator, which inside `shard_map` varies as `operands` do."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(operands)))
    zeros = jnp.zeros(shape, dtype)
    return lax.pcast(zeros, tuple(axes), to="varying") if axes else zeros


def _for_each_group(bounds: jax.Array, step: Step, result: jax.Array) -> jax.Array:
    """`result = step(g, result)` for each group that has rows, in order."""
    filled = jnp.cumsum(bounds[:, 1] > bounds[:, 0], dtype=jnp.int32)
    groups = tiles.edges_passed(filled, len(bounds))
    return _repeat(filled[-1], lambda i, result: step(groups[i], result), result)


def _repeat(count: jax.Array, step: Step, result: jax.Array) -> jax.Array:
    return lax.fori_loop(jnp.zeros_like(count), count, step, result)


def _tiles_in(bounds: jax.Array, group: jax.Array, height: int) -> jax.Array:
    return -((bounds[group, 0] - bounds[group, 1]) // height)


def _row_range(
    bounds: jax.Array, group: jax.Array, tile: jax.Array, height: int
) -> tuple[jax.Array, jax.Array]:
    """A tile's first row, and a `[height, 1]` mask of its rows that belong to the group."""
    first = bounds[group, 0] + tile * height
    return first, jnp.arange(height, dtype=jnp.int32)[:, None] < bounds[group, 1] - first


def _matrix_of(stack: Operand, group: jax.Array) -> Operand:
    data, scale, group_scale = stack.data[group], stack.scale, stack.group_scale
    if group_scale is not None and len(group_scale) > 1:
        group_scale = group_scale[group][None]
    scale = None if scale is None else scale[group]
    return dataclasses.replace(stack, data=data, scale=scale, group_scale=group_scale)


def _padded_value(matrix: Operand, dtype: np.dtype, height: int) -> Value:
    """A dequantized matrix with a tile of zero rows after it, so that no slice is clamped."""
    value = dequantize_with_headroom(matrix, dtype)
    return jax.tree.map(lambda array: jnp.pad(array, ((0, height), (0, 0))), value)


def _matmul(left: Value, right: Value) -> jax.Array:
    """`left @ right.T`."""
    product = jnp.matmul(left[0], right[0].T, precision=lax.Precision.HIGHEST)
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

    def multiply_group(group: jax.Array, result: jax.Array) -> jax.Array:
        weight = dequantize_with_headroom(_matrix_of(b, group), dtype)
        weight = weight if b.layout is Layout.K_MAJOR else (weight[0].T, None)

        def multiply_tile(tile: jax.Array, result: jax.Array) -> jax.Array:
            first, live = _row_range(bounds, group, tile, height)
            tokens = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, height), left)
            product = _matmul(tokens, weight)
            if bias is not None:
                product += bias[group].astype(dtype)
            # The zeros may land on later groups, which then overwrite them.
            return lax.dynamic_update_slice_in_dim(result, jnp.where(live, product, 0), first, 0)

        return _repeat(_tiles_in(bounds, group, height), multiply_tile, result)

    result = _zeros((rows + height, columns), dtype, a, b, bounds, bias)
    return _finish(_for_each_group(bounds, multiply_group, result)[:rows], inputs.add_to, spec)


def _tile_reader(
    operand: Operand, bounds: jax.Array, dtype: np.dtype, height: int
) -> Callable[[jax.Array, jax.Array], Value]:
    """A function from a group and a tile within it to `[R, height]` values, zero past its end."""
    if operand.layout is Layout.TILED:
        stack = dequantize_with_headroom(operand, dtype, bounds)
        first_tile = tiles.tile_bounds(bounds)[:, 0]
        return lambda group, tile: jax.tree.map(lambda x: x[first_tile[group] + tile], stack)
    matrix, _ = _padded_value(operand, dtype, height)

    def read(group: jax.Array, tile: jax.Array) -> Value:
        first, live = _row_range(bounds, group, tile, height)
        return jnp.where(live, lax.dynamic_slice_in_dim(matrix, first, height), 0).T, None

    return read


def k_grouped_gemm(inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    """See `Backend.k_grouped_gemm`."""
    a, b, bounds, bias = inputs.a, inputs.b, inputs.bounds, inputs.bias
    dtype = _accumulator_dtype(a, b, spec)
    tiled = Layout.TILED in (a.layout, b.layout)
    height = TILE if tiled else _tile_height(len(a.data), len(bounds))
    left, right = (_tile_reader(operand, bounds, dtype, height) for operand in (a, b))
    shape = (a.data.shape[1], b.data.shape[1])

    def multiply_group(group: jax.Array, result: jax.Array) -> jax.Array:
        def add_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
            return total + _matmul(left(group, tile), right(group, tile))

        zeros = _zeros(shape, dtype, a, b, bounds)
        total = _repeat(_tiles_in(bounds, group, height), add_tile, zeros)
        return lax.dynamic_update_index_in_dim(result, total, group, 0)

    zeros = _zeros((len(bounds), *shape), dtype, a, b, bounds)
    result = _for_each_group(bounds, multiply_group, zeros)
    return _finish(
        result if bias is None else result + bias[:, None].astype(dtype), inputs.add_to, spec
    )
