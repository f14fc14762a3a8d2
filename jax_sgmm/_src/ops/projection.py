"""A layer's GEMMs with their neighbours, which a GPU's kernels may fuse into them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core import runs
from jax_sgmm._src.core.formats import ungated_dtype
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.specs import (
    DecodeInputs,
    DecodeSpec,
    GemmInputs,
    ProjectionInputs,
    ProjectionResult,
    ProjectionSpec,
    QuantizeInputs,
    QuantizeResult,
)
from jax_sgmm._src.ops.gemm import Gemm, Mode
from jax_sgmm._src.ops.quantizer import quantize_forms
from jax_sgmm._src.transforms.composite import composite


def project(inputs: ProjectionInputs, spec: ProjectionSpec, like: Any = None) -> ProjectionResult:
    """The forward GEMM or the dgrad of one weight or of (gate, up), and any activation after it.

    Two `joined` weights act as one that holds the gate's columns and then up's. For `like`, see
    `primitive.apply`.
    """
    unfused = functools.partial(_dgrad if spec.dgrad else _forward, spec=spec, like=like)
    return composite("project", unfused, inputs, kernels=functools.partial(cuda.project, spec=spec))


def decode_layer(
    inputs: DecodeInputs, spec: DecodeSpec, in_stages: Callable[..., jax.Array], *args: Any
) -> jax.Array:
    """`in_stages(*args)`, which is the layer on `inputs`. With few tokens it is one call."""
    return composite(
        "decode_layer",
        lambda _, args: in_stages(*args),
        inputs,
        args,
        kernels=lambda inputs, _: cuda.decode_layer(inputs, spec),
    )


def wgrad_of_halves(gemm: Gemm, inputs: GemmInputs) -> tuple[jax.Array, jax.Array]:
    """The weight gradients of gate and up, from the joined gradient `inputs.b`."""

    def each_half(inputs: GemmInputs) -> tuple[jax.Array, jax.Array]:
        gate, up = (gemm(inputs.a, half, inputs.bounds) for half in _halves(inputs.b))
        return gate, up

    if gemm.transposed:  # the kernels split a result only between its columns
        return each_half(inputs)
    kernels = functools.partial(cuda.wgrad_of_halves, spec=gemm.spec)
    return composite("wgrad_of_halves", each_half, inputs, kernels=kernels)


def _forward(inputs: ProjectionInputs, spec: ProjectionSpec, like: Any) -> ProjectionResult:
    products = [
        Gemm(Mode.FORWARD, spec.gemm, spec.formats, frozen, shards=spec.shards)(
            inputs.a, w, inputs.bounds, bias=bias, like=like
        )
        for w, bias, frozen in zip(inputs.weights, inputs.biases, spec.frozen, strict=True)
    ]
    hidden = QuantizeResult()
    if spec.hidden:
        hidden = quantize_forms(QuantizeInputs.of(products, runs.each(inputs.bounds)), spec.hidden)
    if spec.joined:
        products = [jnp.concatenate(products, axis=1)]
    return ProjectionResult(tuple(products) if spec.keeps_products else (), hidden)


def _dgrad(inputs: ProjectionInputs, spec: ProjectionSpec, like: Any) -> ProjectionResult:
    gradients = _halves(inputs.a) if spec.joined else (inputs.a,)
    return ProjectionResult((sum_of_dgrads(gradients, inputs, spec, like),), QuantizeResult())


def sum_of_dgrads(
    gradients: tuple[Operand, ...], inputs: ProjectionInputs, spec: ProjectionSpec, like: Any
) -> jax.Array:
    """The sum of each gradient times its weight. `inputs.a` is not read."""
    dtype, total = spec.gemm.out_dtype, None
    options = spec.gemm._replace(out_dtype=ungated_dtype(dtype) if gradients[1:] else dtype)
    for dy, w, frozen in zip(gradients, inputs.weights, spec.frozen, strict=True):
        gemm = Gemm(Mode.DGRAD, options, spec.formats, frozen, shards=spec.shards)
        total = gemm(dy, w, inputs.bounds, add_to=total, like=like)
    assert total is not None
    return total.astype(dtype)


def _halves(joined: Operand) -> tuple[Operand, ...]:
    """A gradient cut between its gate and up columns, where a block ends."""
    # Those are the second axis of a matrix, of a stack of tiles, and of their scales.
    return tuple(jax.tree.map(lambda x, i=i: jnp.split(x, 2, axis=1)[i], joined) for i in (0, 1))
