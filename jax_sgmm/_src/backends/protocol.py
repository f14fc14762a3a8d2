"""What a backend computes.

It sees one device's arrays, already checked, with no batch axis and no dimension of 0.
"""

from typing import Protocol

import jax

from jax_sgmm._src.core.operands import Operand, Parts
from jax_sgmm._src.core.specs import GemmSpec, PackedSpec, QuantizeResult, QuantizeSpec


class Backend(Protocol):
    """The operations behind the primitives. A backend is a module with these functions."""

    def quantize(
        self,
        x: jax.Array,
        up: jax.Array | None,
        dy: jax.Array | None,
        bounds: jax.Array | None,
        spec: QuantizeSpec,
    ) -> QuantizeResult:
        """Quantize `x`, `activation(x)`, or with `dy` the gradient with respect to `x`.

        `x` is a matrix `[M, C]` with `bounds`, or a stack `[G, R, C]` without. A gated activation
        takes `q` from `up`, which is shaped like `x`, or else from the second half of `x`. `dy`
        comes only with an activation and may have its own dtype. Dead rows count as zeros. With
        `bounds`, the block of `spec.rowwise` is one row high.
        """

    def quantize_packed(
        self, x: jax.Array, dy: jax.Array | None, members: jax.Array, spec: PackedSpec
    ) -> tuple[Parts | None, Parts | None]:
        """Quantize flat members rowwise and columnwise, as `quantize` would.

        `x.size` is a multiple of `TILE**2`. `members` is int32 `[G, 3]`: the offset in units of
        `TILE**2` elements, then rows and columns in units of `TILE`. They follow one another from
        offset 0 and fit in `x`. Data and scale bytes after the last are zero.
        """

    def m_grouped_gemm(
        self, a: Operand, b: Operand, bounds: jax.Array, bias: jax.Array | None, spec: GemmSpec
    ) -> jax.Array:
        """`a[m] @ b[g] + bias[g]` for each row m of each group g, as `[M, N]`.

        `a` is a `K_MAJOR` matrix whose `group_scale` is `[1, M or 1]`. `b` is a `K_MAJOR` or
        `MN_MAJOR` stack. `bias` is `[G, N]`, in any floating dtype.
        """

    def k_grouped_gemm(
        self, a: Operand, b: Operand, bounds: jax.Array, bias: jax.Array | None, spec: GemmSpec
    ) -> jax.Array:
        """`a[:, group] @ b[:, group].T + bias[g]` for each group, as `[G, M, N]`.

        Each operand is `TILED`, or a `MN_MAJOR` matrix whose rows `bounds` splits.
        """
