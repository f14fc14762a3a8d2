"""FP8 grouped matrix multiplication and grouped quantization for mixture-of-experts models."""

from jax_sgmm import activations as activations
from jax_sgmm import backends as backends
from jax_sgmm import interop
from jax_sgmm import quantized as quantized
from jax_sgmm._src.api.dense import grouped_dense, moe_mlp
from jax_sgmm._src.api.lora import LoRA
from jax_sgmm._src.api.matmul import scaled_grouped_mm
from jax_sgmm._src.api.moe import moe_layer
from jax_sgmm._src.api.quantization import quantize, quantize_grad, quantize_weights
from jax_sgmm._src.api.ragged import ragged_dot
from jax_sgmm._src.api.rounds import count_rounds
from jax_sgmm._src.api.router import balance_loss, route
from jax_sgmm._src.api.stacked import scan_layers
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core.activations import ClampedSwiGLU
from jax_sgmm._src.core.parallel import Parallel
from jax_sgmm._src.core.recipes import Recipe
from jax_sgmm._src.core.warning import FallbackWarning, SlowPathWarning

__version__ = "0.1.0"

__all__ = [
    "ClampedSwiGLU",
    "FallbackWarning",
    "LoRA",
    "Parallel",
    "Quantized",
    "Recipe",
    "SlowPathWarning",
    "__version__",
    "balance_loss",
    "count_rounds",
    "grouped_dense",
    "interop",
    "moe_layer",
    "moe_mlp",
    "quantize",
    "quantize_grad",
    "quantize_weights",
    "ragged_dot",
    "route",
    "scaled_grouped_mm",
    "scan_layers",
]
