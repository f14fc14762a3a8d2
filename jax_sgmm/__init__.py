"""FP8 grouped matrix multiplication and grouped quantization for mixture-of-experts models."""

from jax_sgmm import interop
from jax_sgmm.activations import ClampedSwiGLU
from jax_sgmm.backends import FallbackWarning
from jax_sgmm.layers import grouped_dense, moe_layer, moe_mlp
from jax_sgmm.matmul import scaled_grouped_mm
from jax_sgmm.quantization import quantize, quantize_grad, quantize_weights
from jax_sgmm.quantized import Quantized
from jax_sgmm.ragged import ragged_dot

__all__ = [
    "ClampedSwiGLU",
    "FallbackWarning",
    "Quantized",
    "grouped_dense",
    "interop",
    "moe_layer",
    "moe_mlp",
    "quantize",
    "quantize_grad",
    "quantize_weights",
    "ragged_dot",
    "scaled_grouped_mm",
]
