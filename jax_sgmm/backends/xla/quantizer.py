"""Quantization of stacks and ragged matrices, with the fused activation and bias gradient."""

import jax
import jax.numpy as jnp

from jax_sgmm.backends.specs import Parts, QuantizeResult, QuantizeSpec, Target
from jax_sgmm.backends.xla import formats, tiles
from jax_sgmm.backends.xla.activations import fused_value
from jax_sgmm.backends.xla.operands import expand_blocks


def _cast(
    values: jax.Array, target: Target, amax: jax.Array, group_amax: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Elements and scales, given the largest magnitude in each block and in that block's group."""
    scale, multiplier = formats.block_scale(target, amax, group_amax)
    if target.block is not None:
        multiplier = expand_blocks(multiplier, target.block, values.shape)
    return formats.saturate(values * multiplier, target.element).astype(target.element), scale


def _quantize_blocks(values: jax.Array, target: Target, group_amax: jax.Array | None) -> Parts:
    """Quantize along the last axis; `group_amax` broadcasts against `values`, if it is needed."""
    amax = group_amax if target.block is None else formats.block_amax(values, target.block)
    assert amax is not None
    data, scale = _cast(values, target, amax, amax if group_amax is None else group_amax)
    return Parts(data, None if target.block is None else scale, None)


def quantize_stack(values: jax.Array, target: Target) -> Parts:
    """Quantize each member of a float32 stack along its last axis."""
    if not target.recipe.has_group_scale:
        return _quantize_blocks(values, target, None)
    group_amax = formats.magnitude_bits(values).max(axis=(1, 2))
    parts = _quantize_blocks(values, target, group_amax[:, None, None])
    return parts._replace(group_scale=formats.group_scale(target, group_amax))


def _column_amax(tiled: jax.Array, bounds: jax.Array) -> jax.Array:
    return tiles.reduce_tiles(jnp.maximum, formats.magnitude_bits(tiled).max(axis=-1), bounds)


def _quantize_rows(matrix: jax.Array, bounds: jax.Array, target: Target) -> Parts:
    if not target.recipe.has_group_scale:
        return _quantize_blocks(matrix, target, None)
    row_amax = formats.magnitude_bits(matrix).max(axis=1, keepdims=True)
    group_amax = tiles.reduce_tiles(jnp.maximum, tiles.to_tiles(row_amax, bounds).max(-1), bounds)
    parts = _quantize_blocks(matrix, target, tiles.spread(group_amax, bounds, len(matrix)))
    return parts._replace(group_scale=formats.group_scale(target, group_amax[:, 0]))


def _quantize_columns(matrix: jax.Array, bounds: jax.Array, target: Target) -> Parts:
    tiled = tiles.to_tiles(matrix, bounds)

    def per_tile(per_group: jax.Array) -> jax.Array:
        return tiles.spread(per_group, tiles.tile_bounds(bounds), len(tiled))

    if target.recipe.has_group_scale:
        group_amax = _column_amax(tiled, bounds).max(axis=1)
        parts = _quantize_blocks(tiled, target, per_tile(group_amax)[:, None, None])
        return parts._replace(group_scale=formats.group_scale(target, group_amax))
    if target.block is not None and target.block[1] is None:
        amax = _column_amax(tiled, bounds)[:, :, None]
        data, _ = _cast(tiled, target, per_tile(amax), per_tile(amax))
        return Parts(data, formats.block_scale(target, amax, amax)[0], None)
    return _quantize_blocks(tiled, target, None)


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
) -> QuantizeResult:
    """See `Backend.quantize`."""
    value = fused_value(spec.activation, x, up, dy, spec.half)
    if bounds is not None:
        value = tiles.zero_dead_rows(value, bounds)
    rounded = value if spec.activation is None else formats.round_to(value, x.dtype)
    if bounds is None:
        last = spec.last and quantize_stack(rounded, spec.last)
        first = spec.first and quantize_stack(rounded.mT, spec.first)
    else:
        last = spec.last and _quantize_rows(rounded, bounds, spec.last)
        first = spec.first and _quantize_columns(rounded, bounds, spec.first)
    plain = rounded.astype(x.dtype) if spec.plain else None
    return QuantizeResult(last, first, plain, _sum_groups(value, bounds) if spec.dbias else None)
