"""The layers, which take and return high-precision arrays and keep quantized residuals."""

from jax_sgmm.layers.dense import grouped_dense, moe_mlp
from jax_sgmm.layers.moe import moe_layer

__all__ = ["grouped_dense", "moe_layer", "moe_mlp"]
