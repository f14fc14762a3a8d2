"""Quantization of stacks and ragged matrices, with the fused activation and bias gradient."""

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends.xla import scales
from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.activation_math import fused_value
from jax_sgmm._src.core.dequantization import expand_blocks
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.recipes import Target
from jax_sgmm._src.core.specs import QuantizeResult, QuantizeSpec

# The mesh axes that cut an array's rows, and those that cut its columns.
Split = tuple[tuple[str, ...], tuple[str, ...]]
_UNSPLIT: Split = ((), ())


def _over_shards(amax: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    return jax.lax.pmax(amax, axes) if axes else amax


def _spans_axis(target: Target) -> bool:
    return target.block is not None and target.block[1] is None


def _cast(values: jax.Array, target: Target, multiplier: jax.Array) -> jax.Array:
    if target.block is not None:
        multiplier = expand_blocks(multiplier, target.block, values.shape)
    return scales.saturate(values * multiplier, target.element).astype(target.element)


def _quantize_blocks(values: jax.Array, target: Target, axes: tuple[str, ...] = ()) -> Parts:
    """Quantize along the last axis, which `axes` cut, for a recipe with block scales alone."""
    assert target.block is not None
    amax = scales.block_amax(values, target.block)
    amax = _over_shards(amax, axes) if _spans_axis(target) else amax
    scale, multiplier = scales.block_scale(target, amax)
    return Parts(_cast(values, target, multiplier), scale, None)


def _quantize_groups(
    values: jax.Array, target: Target, group_amax: jax.Array, spread_amax: jax.Array
) -> Parts:
    """The same for a recipe with group scales; `spread_amax` broadcasts against `values`."""
    if target.block is None:
        scale, multiplier = None, scales.block_scale(target, spread_amax)[1]
    else:
        amax = scales.block_amax(values, target.block)
        scale, multiplier = scales.nested_scale(target, amax, spread_amax)
    return Parts(_cast(values, target, multiplier), scale, scales.group_scale(target, group_amax))


def quantize_stack(stack: jax.Array, target: Target, split: Split = _UNSPLIT) -> Parts:
    """Quantize each member of a float32 stack along its last axis."""
    if not target.recipe.has_group_scale:
        return _quantize_blocks(stack, target, split[1])
    amax = _over_shards(scales.magnitude_bits(stack).max(axis=(1, 2)), split[0] + split[1])
    return _quantize_groups(stack, target, amax, amax[:, None, None])


def _column_amax(bits: jax.Array, bounds: jax.Array) -> jax.Array:
    return tiles.reduce_tiles(jnp.maximum, tiles.to_tiles(bits, bounds).max(axis=-1), bounds)


def _group_amax(matrix: jax.Array, bounds: jax.Array, split: Split) -> jax.Array:
    row_amax = scales.magnitude_bits(matrix).max(axis=1, keepdims=True)
    return _over_shards(_column_amax(row_amax, bounds)[:, 0], split[0] + split[1])


def _quantize_rows(matrix: jax.Array, bounds: jax.Array, target: Target, split: Split) -> Parts:
    if not target.recipe.has_group_scale:
        return _quantize_blocks(matrix, target, split[1])
    amax = _group_amax(matrix, bounds, split)
    return _quantize_groups(matrix, target, amax, tiles.spread(amax, bounds, len(matrix))[:, None])


def _quantize_columns(matrix: jax.Array, bounds: jax.Array, target: Target, split: Split) -> Parts:
    tiled = tiles.to_tiles(matrix, bounds)

    def per_tile(per_group: jax.Array) -> jax.Array:
        return tiles.spread(per_group, tiles.tile_bounds(bounds), len(tiled))

    if target.recipe.has_group_scale:
        amax = _group_amax(matrix, bounds, split)
        return _quantize_groups(tiled, target, amax, per_tile(amax)[:, None, None])
    if not _spans_axis(target):
        return _quantize_blocks(tiled, target)
    amax = _over_shards(_column_amax(scales.magnitude_bits(matrix), bounds), split[0])[:, :, None]
    scale, multiplier = scales.block_scale(target, amax)
    return Parts(_cast(tiled, target, per_tile(multiplier)), scale, None)


def _sum_groups(value: jax.Array, bounds: jax.Array | None) -> jax.Array:
    if bounds is None:
        return value.sum(axis=1)
    return tiles.reduce_tiles(jnp.add, tiles.to_tiles(value, bounds).sum(axis=-1), bounds)


def quantize(
    x: jax.Array,
    up: jax.Array | None,
    dy: jax.Array | None,
    bounds: jax.Array | None,
    spec: QuantizeSpec,
    split: Split = _UNSPLIT,
) -> QuantizeResult:
    """See `Backend.quantize`. Scales that span the shards of `split` agree; `dbias` is local."""
    value = fused_value(spec.activation, x, up, dy, spec.half)
    if bounds is not None:
        value = tiles.zero_dead_rows(value, bounds)
    rounded = value if spec.activation is None else scales.round_to(value, x.dtype)
    if bounds is None:
        last = spec.last and quantize_stack(rounded, spec.last, split)
        first = spec.first and quantize_stack(rounded.mT, spec.first, (split[1], split[0]))
    else:
        last = spec.last and _quantize_rows(rounded, bounds, spec.last, split)
        first = spec.first and _quantize_columns(rounded, bounds, spec.first, split)
    plain = rounded.astype(x.dtype) if spec.plain else None
    return QuantizeResult(last, first, plain, _sum_groups(value, bounds) if spec.dbias else None)
