"""The backend that calls the CUDA kernels."""

from jax_sgmm._src.backends.cuda.ffi import TARGETS, capability_of, launch_counts, obstacle
from jax_sgmm._src.backends.cuda.gemm import k_grouped_gemm, m_grouped_gemm
from jax_sgmm._src.backends.cuda.packed import quantize_packed
from jax_sgmm._src.backends.cuda.plan import plan_gemm, using_kernel
from jax_sgmm._src.backends.cuda.quantizer import quantize

__all__ = [
    "TARGETS",
    "capability_of",
    "k_grouped_gemm",
    "launch_counts",
    "m_grouped_gemm",
    "obstacle",
    "plan_gemm",
    "quantize",
    "quantize_packed",
    "using_kernel",
]
