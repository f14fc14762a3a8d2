"""A layer's GEMMs as FFI calls, with what the chosen kernel fuses into them."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi, hidden
from jax_sgmm._src.backends.cuda.conversions import rows_of
from jax_sgmm._src.backends.cuda.gemm import launch_gemm
from jax_sgmm._src.backends.cuda.kernel_choice import Fusions, KernelChoice, Request, choose_fused
from jax_sgmm._src.core.arithmetic import ceil_div, round_up
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.operands import Layout, Operand, swap_if
from jax_sgmm._src.core.specs import (
    GemmInputs,
    GemmSpec,
    HiddenInputs,
    HiddenResult,
    HiddenSpec,
    LowRank,
    ProjectionInputs,
    WgradInputs,
)
from jax_sgmm._src.core.tiles import TILE


def choose_fused_projection(
    rows: Operand, weights: tuple[Operand, ...], dgrad: bool, request: Request, fusions: Fusions
) -> KernelChoice | None:
    """`choose_fused` for the types of a projection's rows and weights."""
    if dgrad:
        weights = _for_dgrad(weights)
    axis = 2 if dgrad == (weights[0].layout is Layout.K_MAJOR) else 1

    def joined(*halves: ShapeDtypeStruct) -> ShapeDtypeStruct:
        shape = list(halves[0].shape)
        shape[axis] *= len(halves)
        return ShapeDtypeStruct(shape, halves[0].dtype)

    b = jax.tree.map(joined, *weights) if len(weights) == 2 else weights[0]
    return choose_fused(rows, b, request, fusions)


def forward_gemm(
    kernel: KernelChoice, spec: GemmSpec, keeps_product: bool, inputs: ProjectionInputs
) -> tuple[tuple[jax.Array, ...], Operand | None]:
    """See `ops.forward_gemm`."""
    a, activation = inputs.a, kernel.fusions.activation
    results: dict[str, ShapeDtypeStruct | None] = {} if keeps_product else {"out": None}
    if activation:
        rows = len(a.data if inputs.token_of_row is None else inputs.token_of_row)
        cols = sum(map(rows_of, inputs.weights)) // (2 if activation.gated else 1)
        results["hidden"] = ShapeDtypeStruct((rows, cols), a.data.dtype)
        results["hidden_scale"] = ShapeDtypeStruct((rows, ceil_div(cols, TILE)), F32)
    arrays = _launch(kernel, spec, inputs._replace(addends=(_joined_addend(inputs),)), {}, results)
    activated = (
        replace(a, data=arrays["hidden"], scale=arrays["hidden_scale"]) if activation else None
    )
    return (arrays["out"][0],) if keeps_product else (), activated


def dgrad_gemm(kernel: KernelChoice, spec: GemmSpec, inputs: ProjectionInputs) -> jax.Array:
    """See `ops.dgrad_gemm`."""
    inputs = inputs._replace(weights=_for_dgrad(inputs.weights))
    return _launch(kernel, spec, inputs, {}, {})["out"][0]


def dgrad_with_dact(
    kernel: KernelChoice,
    gemm: GemmSpec,
    spec: HiddenSpec,
    dgrad: ProjectionInputs,
    inputs: HiddenInputs,
) -> HiddenResult:
    """See `ops.dgrad_with_dact`."""
    dgrad = dgrad._replace(weights=_for_dgrad(dgrad.weights))
    operands, results, attributes = hidden.buffers(inputs, spec, rows_of(dgrad.weights[0]))
    arrays = _launch(kernel, gemm, dgrad, operands, {**results, "out": None}, attributes)
    return hidden.results_of(arrays, inputs, spec)


def wgrad_gemm(
    kernel: KernelChoice, spec: GemmSpec, transposed: bool, inputs: WgradInputs
) -> list[jax.Array]:
    """See `ops.wgrad_gemm`. With halves, the one gradient is `[gate | up]`."""
    a, b = swap_if(transposed, inputs.x, *inputs.gradients)
    assert a is not None and b is not None
    a_gather, b_gather = swap_if(transposed, inputs.token_of_x, inputs.token_of_dy)
    gemm, operands = GemmInputs(a, b, inputs.bounds), {"a_gather": a_gather, "b_gather": b_gather}
    if not kernel.fusions.halves:
        return [launch_gemm(False, gemm, spec, kernel, operands=operands)["out"]]
    half = ShapeDtypeStruct((len(inputs.bounds) * rows_of(a), rows_of(b) // 2), spec.out_dtype)
    results = {"out": half, "out_second": half}
    arrays = launch_gemm(False, gemm, spec, kernel, operands=operands, results=results)
    return [arrays["out"], arrays["out_second"].reshape(arrays["out"].shape)]


def _launch(
    kernel: KernelChoice,
    spec: GemmSpec,
    inputs: ProjectionInputs,
    operands: Mapping[str, jax.Array | None],
    results: Mapping[str, ShapeDtypeStruct | None],
    attributes: Mapping[str, object] | None = None,
) -> dict[str, jax.Array]:
    (first, *second), (addend,), bias = inputs.weights, inputs.addends, None
    assert kernel.fusions.adds == (addend is not None)
    if addend is not None:
        u, v = (ffi.pad_axis(x, x.ndim - 1, round_up(x.shape[-1], 8)) for x in addend)
        if first.layout is Layout.MN_MAJOR:  # its columns are padded
            v = ffi.pad_axis(v, 1, round_up(v.shape[1], 8))
        operands = {**operands, "u": u, "v": v}
    if any(half is not None for half in inputs.biases):
        zeros = jnp.zeros((len(first.data), rows_of(first)), F32)
        bias = jnp.concatenate([zeros if b is None else b.astype(F32) for b in inputs.biases], 1)
    return launch_gemm(
        True,
        GemmInputs(inputs.a, first, inputs.bounds, bias),
        spec,
        kernel,
        b_second=second[0] if second else None,
        token_of_row=inputs.token_of_row,
        operands=operands,
        results=results,
        attributes=attributes,
    )


def _joined_addend(inputs: ProjectionInputs) -> LowRank | None:
    """The forward addends as one, with the rank last in `v` as dgrad has it.

    Gate's and up's lie side by side along the rank, and each is zero in the other's columns.
    """
    present = {half: addend for half, addend in enumerate(inputs.addends) if addend is not None}
    if not present:
        return None
    width, last = rows_of(inputs.weights[0]), len(inputs.weights) - 1
    factors = [
        jnp.pad(addend.v.mT, ((0, 0), (half * width, (last - half) * width), (0, 0)))
        for half, addend in present.items()
    ]
    u = jnp.concatenate([addend.u for addend in present.values()], axis=1)
    return LowRank(u, jnp.concatenate(factors, axis=2))


def _for_dgrad(weights: tuple[Operand, ...]) -> tuple[Operand, ...]:
    """A weight's layout says where K is. The kernels want to know where the contracted N is."""
    other = {Layout.K_MAJOR: Layout.MN_MAJOR, Layout.MN_MAJOR: Layout.K_MAJOR}
    return tuple(replace(w, layout=other[w.layout]) for w in weights)
