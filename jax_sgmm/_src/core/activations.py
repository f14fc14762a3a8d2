"""The table of activations."""

import dataclasses
import math
import numbers
from typing import Literal, NamedTuple

from jax_sgmm._src.core import checks

ActivationName = Literal["gelu", "qgelu", "silu", "relu", "srelu"]
GatedName = Literal["geglu", "qgeglu", "swiglu", "reglu", "sreglu", "clamped_swiglu"]
Family = Literal["none", "swish", "sigmoid", "relu", "squared_relu"]
Half = Literal["gate", "up"]
HALVES: tuple[Half, ...] = ("gate", "up")


class Activation(NamedTuple):
    """`f(x)`, or if gated `f(p) * q`, where `p` is the gate half and `q` the up half.

    `family` and the constants define `f`.
    "swish" is `x * sigmoid(linear * x)`. "sigmoid" is `x * sigmoid(linear * x * (1 + cubic * x^2))`
    of `x` capped at `limit`, and its `q` is clipped to that limit and then offset.
    """

    family: Family
    linear: float = 0.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0
    gated: bool = False


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """The gated activation of gpt-oss: `p' * sigmoid(alpha * p') * q'`.

    Here `p' = min(p, limit)` and `q' = clip(q, -limit, limit) + offset`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import ClampedSwiGLU, quantize
        >>> x = jnp.array([[100.0, 100.0]])  # p and q
        >>> quantize(x, activation=ClampedSwiGLU(limit=3, alpha=10)).dequantize().tolist()
        [[12.0]]
    """

    limit: float = 7.0
    alpha: float = 1.702
    offset: float = 1.0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a Python or NumPy number, but was {value!r}")
            object.__setattr__(self, name, float(value))
        if not self.limit > 0:
            raise ValueError(f"limit must be positive, but was {self.limit}")
        if not (math.isfinite(self.alpha) and math.isfinite(self.offset)):
            raise ValueError(f"alpha and offset must be finite, but were in {self}")


ClampedSwiGLU.__module__ = "jax_sgmm.activations"  # the name that pickles hold


ActivationLike = ActivationName | GatedName | ClampedSwiGLU


def _clamped(swiglu: ClampedSwiGLU) -> Activation:
    return Activation("sigmoid", swiglu.alpha, limit=swiglu.limit, offset=swiglu.offset, gated=True)


_TABLE = (  # name, name when gated, function
    ("gelu", "geglu", Activation("sigmoid", linear=2 * math.sqrt(2 / math.pi), cubic=0.044715)),
    ("qgelu", "qgeglu", Activation("swish", linear=1.702)),
    ("silu", "swiglu", Activation("swish", linear=1.0)),
    ("relu", "reglu", Activation("relu")),
    ("srelu", "sreglu", Activation("squared_relu")),
)
ACTIVATIONS = {
    **{name: function for name, _, function in _TABLE},
    **{name: function._replace(gated=True) for _, name, function in _TABLE},
    "clamped_swiglu": _clamped(ClampedSwiGLU()),
}


def find_activation(activation: object) -> Activation | None:
    """The activation that a user named."""
    if activation is None:
        return None
    if isinstance(activation, ClampedSwiGLU):
        return _clamped(activation)
    choices = checks.one_of([*map(repr, ACTIVATIONS), "a ClampedSwiGLU", "None"])
    if not isinstance(activation, str):
        raise TypeError(f"activation must be {choices}, but was {activation!r}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be {choices}, but was {activation!r}")
    return ACTIVATIONS[activation]


def output_width(
    activation: Activation | None, name: str, shape: tuple[int, ...], axis: Literal[-1, -2] = -1
) -> int:
    """The length of `axis` after `activation` is applied along it to the array called `name`."""
    if activation is None or not activation.gated:
        return shape[axis]
    if shape[axis] % 2:
        which = "last" if axis == -1 else "second last"
        raise ValueError(
            f"a gated activation halves the {which} axis of {name}, which must be even, but "
            f"{name} has shape {shape}"
        )
    return shape[axis] // 2
