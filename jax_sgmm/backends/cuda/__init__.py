"""The backend that calls the CUDA kernels."""

from jax_sgmm.backends.cuda.extension import TARGETS, capability_of, launch_counts, obstacle
from jax_sgmm.backends.cuda.products import (
    contraction_product,
    kernel_for,
    portable_only,
    rows_product,
)
from jax_sgmm.backends.cuda.quantizer import quantize, quantize_packed

__all__ = [
    "TARGETS",
    "capability_of",
    "contraction_product",
    "kernel_for",
    "launch_counts",
    "obstacle",
    "portable_only",
    "quantize",
    "quantize_packed",
    "rows_product",
]
