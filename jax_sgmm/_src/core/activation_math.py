"""The activations and their derivatives, in float32, or in float64 for float64 input."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_sgmm._src.core.activations import Activation

ValueAndSlope = tuple[jax.Array, jax.Array]

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_GELU_SATURATED = 30.0  # the sigmoid is exactly 0 or 1 from here on, in float64 too


def _sigmoid_weighted(x: jax.Array, z: jax.Array, dz: jax.Array | float) -> ValueAndSlope:
    """`x * s(z)`. Its slope uses `s(-z)` for `1 - s(z)`, which would cancel."""
    weight = jax.nn.sigmoid(z)
    return x * weight, weight + x * (weight * jax.nn.sigmoid(-z) * dz)


def _gelu(x: jax.Array, _: Activation) -> ValueAndSlope:
    bounded = jnp.clip(x, -_GELU_SATURATED, _GELU_SATURATED)  # or the slope would be 0 * inf
    cubic = _GELU_CUBIC * bounded * bounded
    z = _GELU_LINEAR * bounded * (1 + cubic)
    return _sigmoid_weighted(x, z, _GELU_LINEAR * (1 + 3 * cubic))


def _clamped_silu(x: jax.Array, activation: Activation) -> ValueAndSlope:
    clamped = jnp.minimum(x, activation.limit)
    value, slope = _sigmoid_weighted(clamped, activation.alpha * clamped, activation.alpha)
    return value, jnp.where(x > activation.limit, 0, slope)


_FUNCTIONS: dict[str, Callable[[jax.Array, Activation], ValueAndSlope]] = {
    "gelu": _gelu,
    "qgelu": lambda x, _: _sigmoid_weighted(x, 1.702 * x, 1.702),
    "silu": lambda x, _: _sigmoid_weighted(x, x, 1.0),
    "relu": lambda x, _: (jnp.maximum(x, 0), (x > 0).astype(x.dtype)),
    "srelu": lambda x, _: (jnp.square(jnp.maximum(x, 0)), 2 * jnp.maximum(x, 0)),
    "clamped_silu": _clamped_silu,
}


def _multiplier(q: jax.Array, activation: Activation) -> ValueAndSlope:
    """What a gated activation makes of its second half."""
    if activation.function != "clamped_silu":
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
    return _FUNCTIONS[activation.function](upcast(p), activation), _multiplier(
        upcast(q), activation
    )


def activate(activation: Activation, x: jax.Array, up: jax.Array | None = None) -> jax.Array:
    """`activation(x)`, unrounded. A gated one takes `q` from `up` or the second half of `x`."""
    if not activation.gated:
        return _FUNCTIONS[activation.function](upcast(x), activation)[0]
    (gate, _), (multiplier, _) = _halves(activation, x, up)
    return gate * multiplier


def input_gradient(
    activation: Activation,
    x: jax.Array,
    dy: jax.Array,
    up: jax.Array | None = None,
    half: str | None = None,
) -> jax.Array:
    """The unrounded gradient of `activate`: for the "gate" half, the "up" half, or both joined."""
    dy = upcast(dy)
    if not activation.gated:
        return dy * _FUNCTIONS[activation.function](upcast(x), activation)[1]
    (gate, gate_slope), (multiplier, multiplier_slope) = _halves(activation, x, up)
    halves = {"gate": dy * (gate_slope * multiplier), "up": dy * (gate * multiplier_slope)}
    return halves[half] if half else jnp.concatenate([halves["gate"], halves["up"]], axis=-1)


def fused_value(
    activation: Activation | None,
    x: jax.Array,
    up: jax.Array | None,
    dy: jax.Array | None,
    half: str | None = None,
) -> jax.Array:
    """What a quantizer sees before rounding: `x`, `activation(x)`, or with `dy` its gradient."""
    if activation is None:
        return upcast(x)
    if dy is None:
        return activate(activation, x, up)
    return input_gradient(activation, x, dy, up, half)
