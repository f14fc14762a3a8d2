"""The backend that calls the CUDA kernels."""

from jax_sgmm.backends.cuda.extension import TARGETS, capability_of, launch_counts, obstacle
from jax_sgmm.backends.cuda.plan import plan_gemm, using_kernel
from jax_sgmm.backends.cuda.products import contraction_product, rows_product
from jax_sgmm.backends.cuda.quantizer import quantize, quantize_packed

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
