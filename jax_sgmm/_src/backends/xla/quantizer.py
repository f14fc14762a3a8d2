"""Quantization of stacks and ragged matrices, with the fused activation and bias gradient."""

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends.xla import scales
from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.activation_math import fused_value
from jax_sgmm._src.core.dequantization import dequantize, expand_blocks
from jax_sgmm._src.core.formats import BF16, Format
from jax_sgmm._src.core.operands import Parts, from_stack
from jax_sgmm._src.core.recipes import BEFORE_UPCAST
from jax_sgmm._src.core.specs import QuantizeInputs, QuantizeResult, QuantizeSpec

# The mesh axes that cut an array's rows, and those that cut its columns.
Split = tuple[tuple[str, ...], tuple[str, ...]]
_UNSPLIT: Split = ((), ())


def _over_shards(amax: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    return jax.lax.pmax(amax, axes) if axes else amax


def _cast(values: jax.Array, fmt: Format, multiplier: jax.Array) -> jax.Array:
    if fmt.block is not None:
        multiplier = expand_blocks(multiplier, fmt.block, values.shape)
    return scales.saturate(values * multiplier, fmt.element).astype(fmt.element)


def _quantize_blocks(values: jax.Array, fmt: Format, axes: tuple[str, ...] = ()) -> Parts:
    """Quantize along the last axis, which `axes` cut, for a recipe with block scales alone."""
    if fp8 := BEFORE_UPCAST.get(fmt):
        blocks = from_stack(_quantize_blocks(values, fp8), fp8)
        return Parts(dequantize(blocks, BF16), None, None)
    assert fmt.block is not None
    amax = scales.block_amax(values, fmt.block)
    amax = _over_shards(amax, axes) if fmt.scale_spans_k else amax
    scale, multiplier = scales.block_scale(fmt, amax)
    return Parts(_cast(values, fmt, multiplier), scale, None)


def _quantize_groups(
    values: jax.Array, fmt: Format, group_amax: jax.Array, spread_amax: jax.Array
) -> Parts:
    """The same for a recipe with group scales; `spread_amax` broadcasts against `values`."""
    if fmt.block is None:
        scale, multiplier = None, scales.block_scale(fmt, spread_amax)[1]
    else:
        amax = scales.block_amax(values, fmt.block)
        scale, multiplier = scales.nested_scale(fmt, amax, spread_amax)
    return Parts(_cast(values, fmt, multiplier), scale, scales.group_scale(fmt, group_amax))


def quantize_stack(stack: jax.Array, fmt: Format, split: Split = _UNSPLIT) -> Parts:
    """Quantize each matrix of a float32 stack along its last axis."""
    if not fmt.has_group_scale:
        return _quantize_blocks(stack, fmt, split[1])
    amax = _over_shards(scales.magnitude_bits(stack).max(axis=(1, 2)), split[0] + split[1])
    return _quantize_groups(stack, fmt, amax, amax[:, None, None])


def _column_amax(bits: jax.Array, bounds: jax.Array) -> jax.Array:
    return tiles.reduce_tiles(jnp.maximum, tiles.to_tiles(bits, bounds).max(axis=-1), bounds)


def _group_amax(matrix: jax.Array, bounds: jax.Array, split: Split) -> jax.Array:
    row_amax = scales.magnitude_bits(matrix).max(axis=1, keepdims=True)
    return _over_shards(_column_amax(row_amax, bounds)[:, 0], split[0] + split[1])


def _quantize_rowwise(matrix: jax.Array, bounds: jax.Array, fmt: Format, split: Split) -> Parts:
    if not fmt.has_group_scale:
        return _quantize_blocks(matrix, fmt, split[1])
    amax = _group_amax(matrix, bounds, split)
    return _quantize_groups(matrix, fmt, amax, tiles.spread(amax, bounds, len(matrix))[:, None])


def _quantize_columnwise(matrix: jax.Array, bounds: jax.Array, fmt: Format, split: Split) -> Parts:
    tiled = tiles.to_tiles(matrix, bounds)

    def per_tile(per_group: jax.Array) -> jax.Array:
        return tiles.spread(per_group, tiles.tile_bounds(bounds), len(tiled))

    if fmt.has_group_scale:
        amax = _group_amax(matrix, bounds, split)
        return _quantize_groups(tiled, fmt, amax, per_tile(amax)[:, None, None])
    if not fmt.scale_spans_k:
        return _quantize_blocks(tiled, fmt)
    amax = _over_shards(_column_amax(scales.magnitude_bits(matrix), bounds), split[0])[:, :, None]
    scale, multiplier = scales.block_scale(fmt, amax)
    return Parts(_cast(tiled, fmt, per_tile(multiplier)), scale, None)


def _sum_groups(value: jax.Array, bounds: jax.Array | None) -> jax.Array:
    if bounds is None:
        return value.sum(axis=1)
    return tiles.reduce_tiles(jnp.add, tiles.to_tiles(value, bounds).sum(axis=-1), bounds)


def quantize(inputs: QuantizeInputs, spec: QuantizeSpec, split: Split = _UNSPLIT) -> QuantizeResult:
    """See `Backend.quantize`. Scales that span the shards of `split` agree; `dbias` is local."""
    x, bounds = inputs.x, inputs.bounds
    x = scales.round_to(x, BF16) if spec.rounds_to_bf16 else x
    value = fused_value(spec.activation, x, inputs.up, inputs.dy, spec.half)
    if bounds is not None:
        value = tiles.zero_dead_rows(value, bounds)
    rounded = value if spec.activation is None else scales.round_to(value, x.dtype)
    if bounds is None:
        rowwise = spec.rowwise and quantize_stack(rounded, spec.rowwise, split)
        columnwise = spec.columnwise and quantize_stack(
            rounded.mT, spec.columnwise, (split[1], split[0])
        )
    else:
        rowwise = spec.rowwise and _quantize_rowwise(rounded, bounds, spec.rowwise, split)
        columnwise = spec.columnwise and _quantize_columnwise(
            rounded, bounds, spec.columnwise, split
        )
    plain = rounded.astype(x.dtype) if spec.plain else None
    return QuantizeResult(
        rowwise, columnwise, plain, _sum_groups(value, bounds) if spec.dbias else None
    )
