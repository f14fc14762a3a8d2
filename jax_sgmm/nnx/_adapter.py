"""The factors of a weight's adapter as Flax variables."""

import math
import numbers
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.api.lora import LoRA
from jax_sgmm._src.core import checks
from jax_sgmm._src.core.checks import Box
from jax_sgmm.interop.experts import Stack
from jax_sgmm.nnx._parameters import Placement

# Uniform within 1 / sqrt(K) of zero, as PEFT draws it.
_INIT_OF_A = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform", batch_axis=0)


class Adapter(nnx.Module):
    """The update `scale * a @ b` for the weight with this `name` in `weights_of`."""

    def __init__(
        self,
        name: str,
        a: ArrayLike | Box,
        b: ArrayLike | Box,
        placement: Placement,
        dtype: np.dtype | None,
        scale: float = 1.0,
    ):
        self.a = placement.variable(_placed_as(name, "a"), checks.unwrap(a), dtype, nnx.LoRAParam)
        self.b = placement.variable(_placed_as(name, "b"), checks.unwrap(b), dtype, nnx.LoRAParam)
        self.scale = scale

    def on(self, base: Stack) -> LoRA:
        """The adapted weight. Further members, which are a shared expert's slices, get zeros."""
        a, b = self.a[...], self.b[...] * self.scale
        if further := base.shape[0] - len(a):
            a, b = (jnp.pad(factor, ((0, further), (0, 0), (0, 0))) for factor in (a, b))
        return LoRA(base, a, b)


def draw_adapters(
    shapes: Mapping[str, tuple[int, ...]],
    rank: int,
    alpha: float | None,
    param_dtype: DTypeLike,
    placement: Placement,
    rngs: nnx.Rngs,
) -> dict[str, Adapter]:
    """Adapters that change nothing yet, for weights of these names and shapes `[G, K, N]`."""
    if (rank := checks.as_integer("rank", rank)) < 1:
        raise ValueError(f"rank must be a positive integer such as 16, but was {rank!r}")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise ValueError(f"alpha must be a positive number or None, but was {alpha!r}")
    dtype = checks.as_dtype("param_dtype", param_dtype, checks.FLOATS_AND_DOUBLE)
    scale = 1.0 if alpha is None else float(alpha) / rank

    adapters = {}
    for name, (count, k, n) in shapes.items():
        key, zeros = rngs.params(), nnx.initializers.zeros
        a = placement.draw(_placed_as(name, "a"), _INIT_OF_A, key, (count, k, rank), dtype)
        b = placement.draw(_placed_as(name, "b"), zeros, key, (count, rank, n), dtype)
        adapters[name] = Adapter(name, a, b, placement, dtype, scale)
    return adapters


def _placed_as(name: str, factor: str) -> str:
    return f"w_out.{factor}" if name == "w_out" else f"w_in.{factor}"
