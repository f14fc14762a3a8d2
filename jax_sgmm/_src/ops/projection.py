"""The GEMMs of a layer's projections. Each is one fused operation if its step has a kernel."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core import meshes, operands
from jax_sgmm._src.core.formats import unweighted_dtype
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.specs import (
    GemmSpec,
    LowRank,
    ProjectionInputs,
    QuantizeInputs,
    QuantizeSpec,
    WgradInputs,
)
from jax_sgmm._src.ops.gemm import Gemm
from jax_sgmm._src.ops.quantizer import quantize
from jax_sgmm._src.transforms.fused import fused

Products = tuple[jax.Array, ...]


class GemmStep(NamedTuple):
    """A GEMM for each weight of a projection, or one `kernel` that does all of them and more."""

    gemms: tuple[Gemm, ...] = ()
    kernel: cuda.KernelChoice | None = None
    keeps_product: bool = True  # False if only its activation is needed
    joins: bool = False  # gate's and up's products are one array, `[gate | up]`

    @property
    def fusions(self) -> cuda.Fusions:
        return self.kernel.fusions if self.kernel else cuda.Fusions()

    @property
    def gathers(self) -> bool:
        return self.fusions.gathers

    @property
    def activates(self) -> bool:
        return self.fusions.activation is not None

    @property
    def differentiates(self) -> bool:
        return self.fusions.differentiates

    def __str__(self) -> str:
        if self.kernel:
            return f"{self.kernel.name}, with {' and '.join(self.fusions.names)}"
        return ("", "one GEMM", "two GEMMs")[len(self.gemms)]


def forward_gemm(
    step: GemmStep,
    a: Operand,
    weights: tuple[Operand, ...],
    biases: tuple[jax.Array | None, ...],
    addends: tuple[LowRank | None, ...],
    bounds: jax.Array,
    token_of_row: jax.Array | None = None,
) -> tuple[Products, Operand | None]:
    """`a @ w + bias + addend` for each weight, and the quantized activation if the step has it."""
    inputs = ProjectionInputs(a, weights, bounds, biases, token_of_row, addends)
    with jax.named_scope("forward"):
        if step.kernel is None:
            return _forward(step, inputs)
        launch = functools.partial(
            cuda.forward_gemm, step.kernel, step.gemms[0].spec, step.keeps_product
        )
        return fused("fused_forward", functools.partial(_forward, step), launch, inputs)


def dgrad_gemm(
    step: GemmStep,
    gradients: tuple[Operand, ...],
    weights: tuple[Operand, ...],
    addend: LowRank | None,
    bounds: jax.Array,
    token_of_row: jax.Array | None = None,
    like: ShapedArray | None = None,
) -> jax.Array:
    """`addend` plus each weight's `gradient @ w.T`. One gradient for two is `[gate | up]`."""
    with jax.named_scope("dgrad"):
        if step.kernel is None:
            return _sum_of_dgrads(step, gradients, weights, addend, bounds, like)
        inputs = ProjectionInputs(gradients[0], weights, bounds, (), token_of_row, (addend,))
        launch = functools.partial(cuda.dgrad_gemm, step.kernel, step.gemms[0].spec)
        return fused("fused_dgrad", functools.partial(unfused_dgrad, step), launch, inputs)


def wgrad_gemm(
    step: GemmStep,
    inputs: WgradInputs,
    types: tuple[ShapedArray | None, ...],
    sharded_like: Sequence[jax.Array | None],
) -> list[jax.Array | None]:
    """`x.T @ gradient` for each weight that has one of `types`, and None for the others."""

    def each(inputs: WgradInputs) -> list:
        assert inputs.x is not None
        x, gemms = _sorted_rows(inputs.x, inputs.token_of_x), iter(step.gemms)
        gradients = [dy and _sorted_rows(dy, inputs.token_of_dy) for dy in inputs.gradients]
        if len(gradients) < len(types) and gradients[0]:
            gradients = [*_halves(gradients[0])]
        return [
            like and dy and next(gemms)(x, dy, inputs.bounds, sharded_like=hint, like=like)
            for dy, like, hint in zip(gradients, types, sharded_like, strict=True)
        ]

    if not step.gemms:
        return [None] * len(types)
    with jax.named_scope("wgrad"):
        if step.kernel is None:
            return each(inputs)
        gemm = step.gemms[0]
        launch = functools.partial(cuda.wgrad_gemm, step.kernel, gemm.spec, gemm.transposed)
        return fused("fused_wgrad", each, launch, inputs)


def _sorted_rows(matrix: Operand, token_of_row: jax.Array | None) -> Operand:
    if token_of_row is None:
        return matrix
    return jax.tree.map(lambda leaf: meshes.take(leaf, token_of_row), matrix)


def _forward(step: GemmStep, inputs: ProjectionInputs) -> tuple[Products, Operand | None]:
    a, bounds, hidden = _sorted_rows(inputs.a, inputs.token_of_row), inputs.bounds, None
    per_weight = zip(step.gemms, inputs.weights, inputs.biases, inputs.addends, strict=True)
    products = tuple(
        _sum_of_products([(gemm, a, weight)], addend, bounds, bias=bias)
        for gemm, weight, bias, addend in per_weight
    )
    if step.activates:
        spec = QuantizeSpec(a.format, activation=step.fusions.activation, zero_padding=False)
        parts = quantize(QuantizeInputs.of(products, bounds), spec).rowwise
        assert parts is not None and a.format is not None
        hidden = operands.from_rows(parts, a.format, None)
    if step.joins:
        products = (jnp.concatenate(products, axis=1),)
    return products if step.keeps_product else (), hidden


def unfused_dgrad(step: GemmStep, inputs: ProjectionInputs) -> jax.Array:
    """What a fused dgrad computes before any epilogue."""
    gradients, (addend,) = (_sorted_rows(inputs.a, inputs.token_of_row),), inputs.addends
    return _sum_of_dgrads(step, gradients, inputs.weights, addend, inputs.bounds, None)


def _sum_of_dgrads(
    step: GemmStep,
    gradients: tuple[Operand, ...],
    weights: tuple[Operand, ...],
    addend: LowRank | None,
    bounds: jax.Array,
    like: ShapedArray | None,
) -> jax.Array:
    gradients = _halves(gradients[0]) if len(gradients) < len(weights) else gradients
    terms = list(zip(step.gemms, gradients, weights, strict=True))
    return _sum_of_products(terms, addend, bounds, like=like)


def _sum_of_products(
    terms: list[tuple[Gemm, Operand, Operand]],
    addend: LowRank | None,
    bounds: jax.Array,
    *,
    bias: jax.Array | None = None,
    like: ShapedArray | None = None,
) -> jax.Array:
    """The sum of each GEMM of its two operands, of `addend` and of `bias`.

    Each GEMM adds the result of the one before to its accumulator. The addend comes first, since a
    small one would be lost if it were added to a result that is already rounded.
    """
    mode, dtype = terms[0][0].mode, terms[0][0].spec.out_dtype
    if addend is not None:
        spec = GemmSpec(dtype, zero_padding=terms[0][0].spec.zero_padding, internal=True)
        low_rank = Gemm(mode, spec), Operand(addend.u), Operand(addend.v, layout=Layout.MN_MAJOR)
        terms = [low_rank, *terms]
    # The first of two terms could overflow float16.
    wide, total = unweighted_dtype(dtype) if terms[1:] else dtype, None
    biases = [*[None] * (len(terms) - 1), bias]
    for (gemm, rows, weight), term_bias in zip(terms, biases, strict=True):
        gemm = dataclasses.replace(gemm, spec=gemm.spec._replace(out_dtype=wide))
        total = gemm(rows, weight, bounds, bias=term_bias, add_to=total, like=like)
    assert total is not None
    return total.astype(dtype)


def _halves(joined: Operand) -> tuple[Operand, ...]:
    """A gradient cut between its gate and up columns, where a block ends."""
    # Those are the second axis of a matrix, of a stack of tiles, and of their scales.
    return tuple(jax.tree.map(lambda x, i=i: jnp.split(x, 2, axis=1)[i], joined) for i in (0, 1))
