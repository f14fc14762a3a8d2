"""A layer's weights, one stage for each projection."""

import dataclasses

import jax

from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core.operands import swap_axes_if


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Branch:
    """One GEMM of a layer, as the user gave it."""

    weight: jax.Array | Quantized  # [G, K, N], or if `transposed`, [G, N, K]
    bias: jax.Array | None
    prepared: tuple[Quantized | None, Quantized | None] | None  # from quantize_weights
    transposed: bool = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """G, K and N."""
        return swap_axes_if(self.transposed, self.weight.shape)


Stage = tuple[Branch, ...]  # one GEMM, or the gate and the up GEMM of the same input


def expert_count(stages: tuple[Stage, ...]) -> int:
    """How many matrices each stack of weights holds."""
    return stages[0][0].shape[0]
