"""The operations, each a JAX primitive between the layers and the backends."""

from jax_sgmm._src.ops.gemm import Gemm, Mode
from jax_sgmm._src.ops.packed import quantize_packed
from jax_sgmm._src.ops.quantizer import quantize

__all__ = ["Gemm", "Mode", "quantize", "quantize_packed"]
