"""A layer's GEMMs, with what the kernels can fuse into them.

That is gathered tokens, the activation or its derivative, and gate and up weights or their
gradients in two arrays. Each function returns None where it would fuse nothing, or cannot fuse
what it must.
"""

import itertools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda.conversions import rows_of
from jax_sgmm._src.backends.cuda.gemm import launch_gemm, plan_here
from jax_sgmm._src.backends.cuda.hidden import hidden_gradient_by, suits_epilogue
from jax_sgmm._src.backends.cuda.plan import Fusions, Plan
from jax_sgmm._src.backends.cuda.quantizer import PIECE, quantize
from jax_sgmm._src.core import runs
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.operands import Layout, Operand, Parts
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128
from jax_sgmm._src.core.specs import (
    GemmInputs,
    GemmSpec,
    HiddenInputs,
    HiddenResult,
    HiddenSpec,
    ProjectionInputs,
    ProjectionResult,
    ProjectionSpec,
    QuantizeInputs,
    QuantizeResult,
    QuantizeSpec,
)
from jax_sgmm._src.core.tiles import TILE


def project(inputs: ProjectionInputs, spec: ProjectionSpec) -> ProjectionResult | None:
    """See `ops.project`."""
    a, weights, hidden = inputs.a, _as_contracted(inputs.weights, spec.dgrad), spec.hidden
    if not weights or (len(weights) == 2 and not spec.joined) or a.data.shape[1] % PIECE:
        return None
    b = weights[0] if len(weights) == 1 else _joined(weights[0], weights[1], spec.dgrad)
    found = _best_plan(inputs, b, spec)
    if found is None:
        return None
    plan, fusions = found
    rows = len(a.data)
    operands: dict[str, jax.Array | None] = {}
    results: dict[str, ShapeDtypeStruct | None] = {}
    if fusions.halves:
        operands |= {"b": weights[0].data, "b_second": weights[1].data}
    if fusions.gathers:
        operands |= _gathered_tokens(inputs)
    if fusions.activation:
        cols = rows_of(b) // (1 + fusions.activation.gated)
        results["hidden"] = ShapeDtypeStruct((rows, cols), a.data.dtype)
        results["hidden_scale"] = ShapeDtypeStruct((rows, cols // TILE), F32)
        results |= {} if spec.keeps_products else {"out": None}
    gemm = GemmInputs(a, b, runs.merged(inputs.bounds), _joined_bias(inputs.biases, weights))
    arrays = launch_gemm(True, gemm, spec.gemm, plan, fusions, operands, results)
    products: tuple[jax.Array, ...] = (arrays["out"][0],) if "out" in arrays else ()
    if fusions.activation:
        activated = QuantizeResult(Parts(arrays["hidden"], arrays["hidden_scale"], None))
    elif hidden and (hidden.activation or hidden.rowwise):
        activated = quantize(QuantizeInputs.of(products, runs.each(inputs.bounds)), hidden)
    else:
        activated = QuantizeResult(plain=products[0] if hidden else None)
    return ProjectionResult(products if spec.keeps_products else (), activated)


def dgrad_through_hidden(
    dgrad: ProjectionInputs, dgrad_spec: ProjectionSpec, inputs: HiddenInputs, spec: HiddenSpec
) -> HiddenResult | None:
    """See `ops.dgrad_through_hidden`."""
    a, gemm, weights = dgrad.a, dgrad_spec.gemm, _as_contracted(dgrad.weights, dgrad=True)
    if not weights or a.data.shape[1] % PIECE or runs.count(dgrad.bounds) > 1:
        return None
    # The epilogue holds `dy` and the preactivation's gradient at once. Only a layer with gates has
    # saved little enough for that not to raise its peak memory.
    if inputs.gates is None:
        return None
    (b,) = weights
    # Plain operands under a recipe are still to be quantized, by the GEMM.
    is_plain = a.is_plain and b.is_plain and not (dgrad_spec.formats and dgrad_spec.formats.dgrad)
    is_blockwise = a.format == BLOCKWISE_1X128 and b.group_scale is None
    if not ((is_plain or is_blockwise) and suits_epilogue(inputs, spec, a.format)):
        return None
    for gathers in [True, False] if is_blockwise and dgrad.source else [False]:
        fusions = Fusions(gemm.out_dtype, gathers, activation=spec.activation, differentiates=True)
        if plan := plan_here(a, b, True, gemm, fusions):
            break
    else:
        return None

    def launch(operands: Any, results: Any, **attributes: Any) -> dict[str, jax.Array]:
        operands = operands | (_gathered_tokens(dgrad) if gathers else {})
        arrays, results = GemmInputs(a, b, inputs.bounds), results | {"out": None}
        return launch_gemm(True, arrays, gemm, plan, fusions, operands, results, **attributes)

    return hidden_gradient_by(launch, inputs, spec, rows_of(b))


def wgrad_of_halves(inputs: GemmInputs, spec: GemmSpec) -> tuple[jax.Array, jax.Array] | None:
    """See `ops.wgrad_of_halves`."""
    a, b, bounds = runs.merged_along_k(inputs.a, inputs.b, inputs.bounds)
    fusions = Fusions(spec.out_dtype, halves="out")
    plan = plan_here(a, b, False, spec, fusions)
    if plan is None or rows_of(a) % 8:
        return None
    half = ShapeDtypeStruct((len(bounds) * rows_of(a), rows_of(b) // 2), spec.out_dtype)
    results = {"out": half, "out_second": half}
    arrays = launch_gemm(False, GemmInputs(a, b, bounds), spec, plan, fusions, {}, results)
    return arrays["out"], arrays["out_second"].reshape(arrays["out"].shape)


def _gathered_tokens(inputs: ProjectionInputs) -> dict[str, jax.Array]:
    """The buffers that stand for `inputs.a` in a GEMM that gathers."""
    assert inputs.source is not None
    x, token_of_row = inputs.source
    once: Any = (
        jax.tree.map(lambda leaf: leaf[None], x)
        if isinstance(x, Operand)
        else quantize(QuantizeInputs(x[None]), QuantizeSpec(inputs.a.format)).rowwise
    )
    return {"a": once.data, "a_scale": once.scale, "a_gather": token_of_row}


def _as_contracted(weights: tuple[Operand, ...], dgrad: bool) -> list[Operand]:
    """The weights with layouts that refer to the contracted axis; none if that is not theirs."""
    if not dgrad:
        return list(weights)
    if any(w.layout is Layout.K_MAJOR and not w.is_plain for w in weights):
        return []
    other = {Layout.K_MAJOR: Layout.MN_MAJOR, Layout.MN_MAJOR: Layout.K_MAJOR}
    return [replace(w, layout=other[w.layout]) for w in weights]


def _joined(gate: Operand, up: Operand, along_k: bool) -> Operand:
    """Two halves as one operand. Its data gives only the shape, so XLA never makes the copy."""
    axis = 2 if along_k == (gate.layout is Layout.K_MAJOR) else 1
    return jax.tree.map(lambda *halves: jnp.concatenate(halves, axis), gate, up)


def _joined_bias(biases: tuple[jax.Array | None, ...], weights: list[Operand]) -> jax.Array | None:
    if all(bias is None for bias in biases):
        return None
    zeros = jnp.zeros((len(weights[0].data), rows_of(weights[0])), F32)
    return jnp.concatenate([zeros if bias is None else bias.astype(F32) for bias in biases], 1)


def _best_plan(
    inputs: ProjectionInputs, b: Operand, spec: ProjectionSpec
) -> tuple[Plan, Fusions] | None:
    """The plan that fuses the most."""
    a, hidden = inputs.a, spec.hidden
    halves = "" if len(inputs.weights) == 1 else "b_along_k" if spec.dgrad else "b_along_n"
    may_gather = inputs.source is not None and a.format == BLOCKWISE_1X128
    activations = (
        [hidden.activation] if hidden and hidden.rowwise == a.format == BLOCKWISE_1X128 else []
    )
    for gathers, activation in itertools.product(
        [True, False][not may_gather :], [*activations, None]
    ):
        fusions = Fusions(spec.gemm.out_dtype, gathers, halves, activation)
        if (gathers or halves or activation) and (
            plan := plan_here(a, b, True, spec.gemm, fusions)
        ):
            return plan, fusions
    return None
