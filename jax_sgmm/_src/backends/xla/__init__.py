"""The backend operations in plain JAX: the CPU's normal path and the GPU's fallback."""

from jax_sgmm._src.backends.xla.gemm import k_grouped_gemm, m_grouped_gemm, transposed_gemm
from jax_sgmm._src.backends.xla.packed import quantize_packed
from jax_sgmm._src.backends.xla.quantizer import quantize
from jax_sgmm._src.backends.xla.router import load_sums, route
from jax_sgmm._src.backends.xla.routing import combine, sort_by_expert
