"""The table of activations."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

from jax_sgmm._src.core import checks


class Activation(NamedTuple):
    """`function(x)`, or if gated `function(p) * q`; only "clamped_silu" reads the numbers."""

    function: str  # "gelu", "qgelu", "silu", "relu", "srelu" or "clamped_silu"
    gated: bool = False
    limit: float = 0.0
    alpha: float = 0.0
    offset: float = 0.0


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """The gated activation of gpt-oss: `p' * sigmoid(alpha * p') * q'`.

    Here `p' = min(p, limit)` and `q' = clip(q, -limit, limit) + offset`.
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


def _clamped(activation: ClampedSwiGLU) -> Activation:
    return Activation("clamped_silu", True, activation.limit, activation.alpha, activation.offset)


_GATED_NAMES = {
    "gelu": "geglu",
    "qgelu": "qgeglu",
    "silu": "swiglu",
    "relu": "reglu",
    "srelu": "sreglu",
}

ACTIVATIONS = {
    **{name: Activation(name) for name in _GATED_NAMES},
    **{gated: Activation(name, gated=True) for name, gated in _GATED_NAMES.items()},
    "clamped_swiglu": _clamped(ClampedSwiGLU()),
}


def find_activation(activation: Any) -> Activation | None:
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


def output_width(activation: Activation | None, name: str, shape: tuple[int, ...]) -> int:
    """The last dimension of `activation` applied to the array called `name`."""
    if activation is None or not activation.gated:
        return shape[-1]
    if shape[-1] % 2:
        raise ValueError(
            f"a gated activation halves the last axis of {name}, which must be even, but {name} "
            f"has shape {shape}"
        )
    return shape[-1] // 2
