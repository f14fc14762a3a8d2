"""The backend operations in plain JAX: the CPU's normal path and the GPU's fallback."""

from jax_sgmm._src.backends.xla.gemm import contraction_product, rows_product
from jax_sgmm._src.backends.xla.packed import quantize_packed
from jax_sgmm._src.backends.xla.quantizer import quantize

__all__ = ["contraction_product", "quantize", "quantize_packed", "rows_product"]
