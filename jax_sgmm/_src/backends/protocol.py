"""What a backend computes.

It sees one device's arrays, already checked, with no batch axis and no dimension of 0.
"""

from typing import Protocol

import jax

from jax_sgmm._src.core.specs import (
    GemmInputs,
    GemmSpec,
    PackedInputs,
    PackedSpec,
    QuantizeInputs,
    QuantizeResult,
    QuantizeSpec,
)


class Backend(Protocol):
    """The operations behind the primitives. A backend is a module with these functions."""

    def quantize(self, inputs: QuantizeInputs, spec: QuantizeSpec) -> QuantizeResult:
        """Quantize `x`, `activation(x)`, or with `dy` the gradient with respect to `x`.

        A gated activation takes `q` from `up`, or else from the second half of `x`. Dead rows count
        as zeros. With `bounds`, the block of `spec.rowwise` is one row high.
        """

    def quantize_packed(self, inputs: PackedInputs, spec: PackedSpec) -> QuantizeResult:
        """Quantize flat members rowwise and columnwise, as `quantize` would, into flat results.

        The members follow one another from offset 0 and fit in `x`. Data and scale bytes after the
        last are zero.
        """

    def m_grouped_gemm(self, inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
        """`a[m] @ b[g] + bias[g]` for each row m of each group g, as `[M, N]`.

        `a` is a K-major matrix whose `group_scale` is `[1, M or 1]`. `b` is a K-major or MN-major
        stack. In both GEMMs, any `add_to` has the result's dtype and is added before rounding.
        """

    def transposed_gemm(self, inputs: GemmInputs, spec: GemmSpec) -> jax.Array | None:
        """`m_grouped_gemm` for a quantized MN-major `b`, whose blocks lie as they are stored.

        It is None if no kernel reads such a `b`, which must then be converted.
        """

    def k_grouped_gemm(self, inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
        """`a[:, group] @ b[:, group].T + bias[g]` for each group, as `[G, M, N]`.

        Each operand is tiled, or an MN-major matrix whose rows `bounds` splits.
        """
