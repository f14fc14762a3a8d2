"""The check of a layer's `activation`, which may be a function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.api.types import LayerActivation
from jax_sgmm._src.core.activations import Activation, find_activation, output_width
from jax_sgmm._src.core.operands import swap_axes_if
from jax_sgmm._src.layers.layer import Projection
from jax_sgmm._src.layers.row_function import RowFunction


class CheckedActivation(NamedTuple):
    """One of the kernels' own activations, a function, or neither."""

    fused: Activation | None = None
    function: RowFunction | None = None

    @property
    def takes_halves(self) -> bool:
        """Whether the weight before it may be `(gate, up)`."""
        return self.function is not None or (self.fused is not None and self.fused.gated)

    def width(self, name: str, up: Projection, rows: int, dtype: np.dtype) -> int:
        """The width of its result for `rows` rows of the product with the weight called `name`."""
        (count, k, columns), transposed = up[0].shape, up[0].transposed
        columns *= len(up)
        if (function := self.function) is None:
            shape = swap_axes_if(transposed, (count, k, columns))
            return output_width(self.fused, name, shape, -2 if transposed else -1)
        result = jax.eval_shape(lambda x: function(x), jax.ShapeDtypeStruct((rows, columns), dtype))
        is_matrix = isinstance(result, jax.ShapeDtypeStruct) and result.ndim == 2
        if not (
            is_matrix and result.shape[0] == rows and jnp.issubdtype(result.dtype, jnp.floating)
        ):
            raise ValueError(
                "activation must map rows [M, C] to one floating-point array [M, D], but for rows "
                f"of shape {(rows, columns)} it gave {result}"
            )
        return int(result.shape[1])


def check_activation(activation: LayerActivation | None) -> CheckedActivation:
    """What a user gave as a layer's activation."""
    if callable(activation) and not isinstance(activation, type):
        return CheckedActivation(function=activation)
    return CheckedActivation(find_activation(activation))
