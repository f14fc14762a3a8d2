"""A stack of experts as Flax variables."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_sgmm._src.api.types import LayerActivation, MlpQuantizedWeights
from jax_sgmm._src.api.weights import AsBfloat16
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core import checks
from jax_sgmm._src.core.activations import find_activation
from jax_sgmm._src.core.formats import BF16, F32
from jax_sgmm._src.core.parallel import Parallel
from jax_sgmm.interop.experts import (
    Experts,
    Weight,
    adapters_of,
    base_of,
    weights_of,
    with_weights,
)
from jax_sgmm.nnx._adapter import Adapter
from jax_sgmm.nnx._parameters import placement_of

_ARRAYS = ("w_in", "w_out", "b_in", "b_out")


class ExpertStack(nnx.Module):
    """Experts as variables. The attributes' names are keys in stored checkpoints."""

    adapters: nnx.Dict | None = None  # an `Adapter` under some of the names of `weights_of`

    def __init__(
        self,
        experts: Experts,
        parallel: Parallel | None,
        dtype: DTypeLike | None,
        param_dtype: np.dtype | None,
    ):
        placement = placement_of(parallel)

        def variable(name: str, value: Weight | tuple[Weight, ...]) -> nnx.Variable | nnx.List:
            if isinstance(value, tuple):
                return nnx.List([variable(name, half) for half in value])
            return placement.variable(name, base_of(value), param_dtype)

        for name in _ARRAYS:
            value = getattr(experts, name)
            setattr(self, name, nnx.data(None if value is None else variable(name, value)))
        self.activation, self.recipe = experts.activation, experts.recipe
        self.gates_on_input = experts.gates_on_input
        self.parallel, self.dtype = parallel, dtype
        if given := adapters_of(experts):
            self.set_adapters(
                {name: Adapter(name, w.a, w.b, placement, param_dtype) for name, w in given.items()}
            )

    def set_adapters(self, adapters: dict[str, Adapter]) -> None:
        self.adapters = nnx.data(nnx.Dict(adapters))

    def arrays(self, cast: bool = True) -> dict[str, Any]:
        """The bases and biases by name. With `cast` they stand for the dtype of the computation."""

        def value_of(name: str, variable: nnx.Variable | nnx.List | None) -> object:
            if isinstance(variable, nnx.List):
                return tuple(value_of(name, half) for half in variable)
            value = checks.unwrap(variable)
            if not cast or self.dtype is None or value is None or isinstance(value, Quantized):
                return value
            if name.startswith("w_") and value.dtype == F32 and np.dtype(self.dtype) == BF16:
                return AsBfloat16(value)
            return value.astype(self.dtype)

        return {name: value_of(name, getattr(self, name)) for name in _ARRAYS}

    def as_experts(self, arrays: dict[str, Any]) -> Experts:
        """The layer of these `arrays` and this stack's adapters."""
        experts = Experts(
            **arrays,
            activation=self.activation,
            recipe=self.recipe,
            gates_on_input=self.gates_on_input,
        )
        bases = {name: base_of(weight) for name, weight in weights_of(experts).items()}
        adapted = {name: adapter.on(bases[name]) for name, adapter in (self.adapters or {}).items()}
        return with_weights(experts, adapted)

    def __call__(
        self,
        x: jax.Array,
        ids: jax.Array,
        gates: jax.Array,
        w_quantized: MlpQuantizedWeights | None = None,
    ) -> jax.Array:
        experts = self.as_experts(self.arrays())
        return experts(x, ids, gates, parallel=self.parallel, w_quantized=w_quantized)


def with_biases(experts: Experts, dtype: np.dtype) -> Experts:
    """`experts`, with zeros for the biases that they lack."""

    def zeros(weight: Weight) -> jax.Array:
        return jnp.zeros((weight.shape[0], weight.shape[2]), dtype)

    w_in, b_in, b_out = experts.w_in, experts.b_in, experts.b_out
    if b_in is None:
        b_in = (zeros(w_in[0]), zeros(w_in[1])) if isinstance(w_in, tuple) else zeros(w_in)
    if b_out is None:
        b_out = zeros(experts.w_out)
    return dataclasses.replace(experts, b_in=b_in, b_out=b_out)


def is_gated(activation: LayerActivation | None, width: int) -> bool:
    """Whether the activation halves its rows."""
    if not callable(activation):
        return bool((named := find_activation(activation)) and named.gated)
    rows = jax.ShapeDtypeStruct((1, 2 * width), jnp.float32)
    return bool(jax.eval_shape(activation, rows).shape[1] == width)
