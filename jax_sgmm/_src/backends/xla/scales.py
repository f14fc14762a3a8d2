"""Rounding to narrow formats, and the scale formulas.

Magnitudes travel as the bits of a float32. Those order as the numbers do, with NaN above infinity,
so that no maximum can lose a non-finite value.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.dequantization import block_extent
from jax_sgmm._src.core.formats import E4M3, E8M0, F32, Block, Format

_FLOAT32 = np.finfo(np.float32)
_MANTISSA_BITS = 23
_INFINITY_BITS = 0x7F800000
_E8M0_NAN = 255

ScaleAndMultiplier = tuple[jax.Array, jax.Array]


def round_to(values: jax.Array, dtype: np.dtype) -> jax.Array:
    """Float32 `values` rounded as in `dtype`. XLA would delete a cast there and back."""
    if dtype.itemsize >= values.dtype.itemsize:
        return values
    info = jnp.finfo(dtype)
    # The 8- and 4-bit formats use their top exponent for numbers, and arrive already clamped.
    exponent_bits = info.nexp if dtype.itemsize == 2 else _FLOAT32.nexp
    normal = lax.reduce_precision(values, exponent_bits, info.nmant)
    if info.nexp == _FLOAT32.nexp:
        return normal
    step = float(info.smallest_subnormal)
    subnormal = jnp.rint(values * (1 / step)) * step
    return jnp.where(jnp.abs(values) < float(info.smallest_normal), subnormal, normal)


def saturate(values: jax.Array, element: np.dtype) -> jax.Array:
    """Float32 `values` clamped and rounded to the numbers that `element` holds."""
    largest = float(jnp.finfo(element).max)
    return round_to(jnp.clip(values, -largest, largest), element)


def magnitude_bits(values: jax.Array) -> jax.Array:
    """The bits of `abs(values)`."""
    return lax.bitcast_convert_type(values, jnp.int32) & 0x7FFFFFFF


def block_amax(values: jax.Array, block: Block) -> jax.Array:
    """The bits of each block's largest magnitude."""
    *stack, rows, columns = values.shape
    height, width = block_extent(block, values.shape)
    padding = [(0, 0)] * len(stack) + [(0, -rows % height), (0, -columns % width)]
    bits = jnp.pad(magnitude_bits(values), padding)
    return bits.reshape(*stack, ceil_div(rows, height), height, -1, width).max(axis=(-3, -1))


def _from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _nan_unless_finite(scale: jax.Array, amax: jax.Array) -> jax.Array:
    return jnp.where(amax < _INFINITY_BITS, scale, jnp.nan)


def _reciprocal_of_largest(element: np.dtype) -> np.float32:
    return np.float32(1) / np.float32(jnp.finfo(element).max)


def _exact_scale(amax: jax.Array, element: np.dtype) -> jax.Array:
    """The scale that maps `amax` to the largest element."""
    return _from_bits(amax) * _reciprocal_of_largest(element)


def _power_of_two(fmt: Format, amax: jax.Array) -> ScaleAndMultiplier:
    exact = magnitude_bits(_exact_scale(jnp.minimum(amax, _INFINITY_BITS), fmt.element))
    rounded_up = (exact + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS
    exponent = jnp.clip(rounded_up, 1 if fmt.scale_dtype == F32 else 0, 254)
    multiplier = _from_bits((254 - exponent) << _MANTISSA_BITS)
    if fmt.scale_dtype == F32:
        return _nan_unless_finite(_from_bits(exponent << _MANTISSA_BITS), amax), multiplier
    code = jnp.where(amax < _INFINITY_BITS, exponent, _E8M0_NAN).astype(jnp.uint8)
    return lax.bitcast_convert_type(code, E8M0), multiplier


def _amax(fmt: Format, amax: jax.Array) -> ScaleAndMultiplier:
    scale = jnp.maximum(_exact_scale(amax, fmt.element), _FLOAT32.smallest_normal)
    return _nan_unless_finite(scale, amax), 1 / scale


def block_scale(fmt: Format, amax: jax.Array) -> ScaleAndMultiplier:
    """Each block's stored scale, and the float32 that its values are multiplied by."""
    assert fmt.rule in ("power_of_two", "amax")
    return (_power_of_two if fmt.rule == "power_of_two" else _amax)(fmt, amax)


def _group_multiplier(fmt: Format, group_amax: jax.Array) -> jax.Array:
    """What maps a group's largest magnitude to the largest element under the largest scale."""
    largest = float(jnp.finfo(fmt.element).max) * float(jnp.finfo(E4M3).max)
    multiplier = jnp.minimum(largest / _from_bits(group_amax), _FLOAT32.max)
    return jnp.where(group_amax == 0, 1, multiplier)


def nested_scale(fmt: Format, amax: jax.Array, group_amax: jax.Array) -> ScaleAndMultiplier:
    """As `block_scale`, for blocks under the scale of a group."""
    group_multiplier = _group_multiplier(fmt, group_amax)
    # The barrier keeps XLA from regrouping the three operands, which would round differently.
    per_amax = lax.optimization_barrier(group_multiplier * _reciprocal_of_largest(fmt.element))
    scale = saturate(_from_bits(amax) * per_amax, E4M3)
    return scale.astype(E4M3), jnp.minimum(1 / (scale * (1 / group_multiplier)), _FLOAT32.max)


def group_scale(fmt: Format, group_amax: jax.Array) -> jax.Array:
    """Each group's float32 scale."""
    if fmt.block is None:
        return block_scale(fmt, group_amax)[0]
    return _nan_unless_finite(1 / _group_multiplier(fmt, group_amax), group_amax)
