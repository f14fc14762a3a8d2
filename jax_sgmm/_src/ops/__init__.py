"""The operations, each a JAX primitive between the layers and the backends."""

from jax_sgmm._src.ops.gemm import Mode, Product
from jax_sgmm._src.ops.packed import quantize_packed
from jax_sgmm._src.ops.quantizer import quantize

__all__ = ["Mode", "Product", "quantize", "quantize_packed"]
