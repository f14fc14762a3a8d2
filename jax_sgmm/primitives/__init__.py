"""The JAX primitives between the public functions and the backends."""

from jax_sgmm.primitives.packed import quantize_packed
from jax_sgmm.primitives.product import Mode, Product
from jax_sgmm.primitives.quantizer import quantize

__all__ = ["Mode", "Product", "quantize", "quantize_packed"]
