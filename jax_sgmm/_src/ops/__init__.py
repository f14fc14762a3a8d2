"""The operations, each a JAX primitive between the layers and the backends."""

from jax_sgmm._src.ops.gemm import Gemm, Mode
from jax_sgmm._src.ops.hidden import activation_gradients, dgrad_through_hidden, hidden_gradient
from jax_sgmm._src.ops.packed import quantize_packed
from jax_sgmm._src.ops.projection import decode_layer, project, sum_of_dgrads, wgrad_of_halves
from jax_sgmm._src.ops.quantizer import quantize, quantize_across, quantize_forms
from jax_sgmm._src.ops.routing import combine, dispatch, sort_by_expert

__all__ = [
    "Gemm",
    "Mode",
    "activation_gradients",
    "combine",
    "decode_layer",
    "dgrad_through_hidden",
    "dispatch",
    "hidden_gradient",
    "project",
    "quantize",
    "quantize_across",
    "quantize_forms",
    "quantize_packed",
    "sort_by_expert",
    "sum_of_dgrads",
    "wgrad_of_halves",
]
