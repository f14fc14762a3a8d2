"""The operations, between the layers and the backends.

`Gemm`, `quantize` and `quantize_packed` are primitives with rules of their own. The other
`quantize_...` functions are helpers around `quantize`, as `ThinGemms` are around `Gemm`. The rest
are fused operations: each has a CUDA kernel, and a definition in those primitives and plain JAX,
never in another fused operation.
"""

from jax_sgmm._src.ops.decode import decode_layer
from jax_sgmm._src.ops.gemm import Gemm, Mode
from jax_sgmm._src.ops.hidden import dgrad_with_dact, hidden_gradient
from jax_sgmm._src.ops.packed import quantize_packed
from jax_sgmm._src.ops.projection import GemmStep, dgrad_gemm, forward_gemm, wgrad_gemm
from jax_sgmm._src.ops.quantizer import quantize, quantize_across, quantize_forms, quantize_tokens
from jax_sgmm._src.ops.router import load_sums, route
from jax_sgmm._src.ops.routing import combine, dispatch, sort_by_expert
from jax_sgmm._src.ops.thin import ThinGemms
