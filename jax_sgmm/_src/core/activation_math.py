"""The activations and their derivatives, in float32, or in float64 for float64 input."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_sgmm._src.core.activations import Activation, Family, Half

ValueAndSlope = tuple[jax.Array, jax.Array]

_SATURATED = 30.0  # from here on the sigmoid of GeLU's cubic is exactly 0 or 1, in float64 too


def _sigmoid_weighted(x: jax.Array, z: jax.Array, dz: jax.Array | float) -> ValueAndSlope:
    """`x * s(z)`. Its slope uses `s(-z)` for `1 - s(z)`, which would cancel."""
    weight = jax.nn.sigmoid(z)
    return x * weight, weight + x * (weight * jax.nn.sigmoid(-z) * dz)


def _swish(x: jax.Array, activation: Activation) -> ValueAndSlope:
    linear = activation.linear
    return _sigmoid_weighted(x, x if linear == 1 else linear * x, linear)


def _clamps(activation: Activation) -> bool:
    """Whether the limit and the offset apply. A cubic with neither, which is GeLU, skips them."""
    is_gelu = activation.cubic and activation.limit == math.inf and not activation.offset
    return activation.family == "sigmoid" and not is_gelu


def _sigmoid(x: jax.Array, activation: Activation) -> ValueAndSlope:
    linear, clamps = activation.linear, _clamps(activation)
    capped = jnp.minimum(x, activation.limit) if clamps else x
    if activation.cubic:
        bounded = jnp.clip(capped, -_SATURATED, _SATURATED)  # or the slope would be 0 * inf
        cubic = activation.cubic * bounded * bounded
        z = linear * bounded * (1 + cubic)
        value, slope = _sigmoid_weighted(capped, z, linear * (1 + 3 * cubic))
    else:
        value, slope = _sigmoid_weighted(capped, linear * capped, linear)
    return value, jnp.where(x > activation.limit, 0, slope) if clamps else slope


_FAMILIES: dict[Family, Callable[[jax.Array, Activation], ValueAndSlope]] = {
    "swish": _swish,
    "sigmoid": _sigmoid,
    "relu": lambda x, _: (jnp.maximum(x, 0), (x > 0).astype(x.dtype)),
    "squared_relu": lambda x, _: (jnp.square(jnp.maximum(x, 0)), 2 * jnp.maximum(x, 0)),
}


def _multiplier(q: jax.Array, activation: Activation) -> ValueAndSlope:
    """What a gated activation makes of its second half."""
    if not _clamps(activation):
        return q, jnp.ones_like(q)
    clamped = jnp.clip(q, -activation.limit, activation.limit)
    return clamped + activation.offset, (jnp.abs(q) <= activation.limit).astype(q.dtype)


def upcast(x: jax.Array) -> jax.Array:
    """`x` in the precision that activations are computed in."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def _halves(
    activation: Activation, x: jax.Array, up: jax.Array | None
) -> tuple[ValueAndSlope, ValueAndSlope]:
    p, q = jnp.split(x, 2, axis=-1) if up is None else (x, up)
    return _FAMILIES[activation.family](upcast(p), activation), _multiplier(upcast(q), activation)


def activate(activation: Activation, x: jax.Array, up: jax.Array | None = None) -> jax.Array:
    """`activation(x)`, unrounded. A gated one takes `q` from `up` or the second half of `x`."""
    if not activation.gated:
        return _FAMILIES[activation.family](upcast(x), activation)[0]
    (gate, _), (multiplier, _) = _halves(activation, x, up)
    return gate * multiplier


def input_gradient(
    activation: Activation,
    x: jax.Array,
    dy: jax.Array,
    up: jax.Array | None = None,
    half: Half | None = None,
) -> jax.Array:
    """The unrounded gradient of `activate`: for the "gate" half, the "up" half, or both joined."""
    dy = upcast(dy)
    if not activation.gated:
        return dy * _FAMILIES[activation.family](upcast(x), activation)[1]
    (gate, gate_slope), (multiplier, multiplier_slope) = _halves(activation, x, up)
    halves = {"gate": dy * (gate_slope * multiplier), "up": dy * (gate * multiplier_slope)}
    return halves[half] if half else jnp.concatenate([halves["gate"], halves["up"]], axis=-1)


def fused_value(
    activation: Activation | None,
    x: jax.Array,
    up: jax.Array | None,
    dy: jax.Array | None,
    half: Half | None = None,
) -> jax.Array:
    """What a quantizer sees before rounding: `x`, `activation(x)`, or with `dy` its gradient."""
    if activation is None:
        return upcast(x)
    if dy is None:
        return activate(activation, x, up)
    return input_gradient(activation, x, dy, up, half)
