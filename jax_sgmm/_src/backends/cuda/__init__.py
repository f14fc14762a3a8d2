"""The backend that calls the CUDA kernels."""

from jax_sgmm._src.backends.cuda.ffi import TARGETS, capability_of, launch_counts, obstacle
from jax_sgmm._src.backends.cuda.gemm import contraction_product, rows_product
from jax_sgmm._src.backends.cuda.packed import quantize_packed
from jax_sgmm._src.backends.cuda.plan import plan_gemm, using_kernel
from jax_sgmm._src.backends.cuda.quantizer import quantize

__all__ = [
    "TARGETS",
    "capability_of",
    "contraction_product",
    "launch_counts",
    "obstacle",
    "plan_gemm",
    "quantize",
    "quantize_packed",
    "rows_product",
    "using_kernel",
]
