"""A layer's weights, one stage for each projection."""

from typing import NamedTuple

import jax

from jax_sgmm._src.container import Quantized


class Branch(NamedTuple):
    """One GEMM of a layer, as the user gave it."""

    weight: jax.Array | Quantized  # [G, K, N]
    bias: jax.Array | None
    prepared: tuple[Quantized | None, Quantized | None] | None  # from quantize_weights


Stage = tuple[Branch, ...]  # one GEMM, or the gate and the up GEMM of the same input


def expert_count(stages: tuple[Stage, ...]) -> int:
    """How many matrices each stack of weights holds."""
    return stages[0][0].weight.shape[0]
