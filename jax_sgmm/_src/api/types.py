"""The types of the layers' arguments."""

from collections.abc import Sequence

from jax.typing import ArrayLike

from jax_sgmm._src.api.lora import LoRA
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core.activations import ActivationLike
from jax_sgmm._src.core.checks import Box
from jax_sgmm._src.layers.row_function import RowFunction

LayerActivation = ActivationLike | RowFunction

Weight = ArrayLike | Quantized | LoRA | Box
Weights = Weight | Sequence[Weight]  # one stack, or (gate, up)
Bias = ArrayLike | Box
Biases = Bias | Sequence[Bias]  # one array, or (gate, up)

WeightPair = tuple[Quantized | None, Quantized | None]  # from `quantize_weights`: forward, dgrad
QuantizedWeights = WeightPair | Sequence[WeightPair] | Box  # one pair, or those of (gate, up)
MlpQuantizedWeights = Sequence[QuantizedWeights | None] | Box  # for `w_in` and for `w_out`
