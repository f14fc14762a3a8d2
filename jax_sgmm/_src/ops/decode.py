"""A whole layer on few tokens, as one fused operation."""

import functools

import jax
import numpy as np

from jax_sgmm._src.backends import cuda, xla
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.formats import unweighted_dtype
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.specs import (
    DecodeInputs,
    DecodeSpec,
    GemmSpec,
    QuantizeInputs,
    QuantizeSpec,
)
from jax_sgmm._src.ops.gemm import Gemm, Mode
from jax_sgmm._src.ops.quantizer import quantize_forms
from jax_sgmm._src.transforms.fused import fused


def decode_layer(inputs: DecodeInputs, spec: DecodeSpec) -> jax.Array:
    """The layer's result. The weights are used as they are, and the recipe applies to the rows."""
    definition, launch = (functools.partial(f, spec=spec) for f in (_in_steps, cuda.decode_layer))
    return fused("decode_layer", definition, launch, inputs)


def _in_steps(inputs: DecodeInputs, spec: DecodeSpec) -> jax.Array:
    x, weights, biases, bounds, ids, router_weights = inputs
    if ids is not None:
        routes, bounds = xla.sort_by_expert(ids, len(weights[0].data))
        x = meshes.take(x, routes.token_of_row)
    assert bounds is not None

    def multiply(rows: jax.Array, index: int, dtype: np.dtype) -> jax.Array:
        gemm = Gemm(Mode.FORWARD, GemmSpec(dtype), spec.formats, frozen=True)
        return gemm(Operand(rows), weights[index], bounds, bias=biases[index])

    products = [multiply(x, index, x.dtype) for index in range(len(weights) - 1)]
    activated = QuantizeSpec(activation=spec.activation, plain=True)
    hidden = quantize_forms(QuantizeInputs.of(products, bounds), activated).plain
    assert hidden is not None
    y = multiply(
        hidden, -1, spec.out_dtype if router_weights is None else unweighted_dtype(x.dtype)
    )
    return (
        y if ids is None else xla.combine(y, routes.row_of_choice, router_weights, spec.out_dtype)
    )
