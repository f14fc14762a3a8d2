"""The M-grouped and the K-grouped GEMM as FFI calls."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import (
    convert,
    is_transposed,
    normalize,
    pad_group_vector,
    rows_of,
)
from jax_sgmm._src.backends.cuda.kernel_choice import (
    Fusions,
    KernelChoice,
    Request,
    choose_fused,
    choose_kernel,
    choose_transposed,
    named_kernel,
)
from jax_sgmm._src.backends.cuda.slow_calls import warn_if_slow
from jax_sgmm._src.core.arithmetic import round_up
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.specs import GemmInputs, GemmSpec


def m_grouped_gemm(inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    """See `Backend.m_grouped_gemm`."""
    return _gemm(True, inputs, spec)[0]


def k_grouped_gemm(inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    """See `Backend.k_grouped_gemm`."""
    return _gemm(False, inputs, spec)


def transposed_gemm(inputs: GemmInputs, spec: GemmSpec) -> jax.Array | None:
    """See `Backend.transposed_gemm`."""
    request = Request.of(True, spec, ffi.target_capability())
    fusions = Fusions(accumulates=inputs.add_to is not None)
    kernel = choose_transposed(inputs.a, inputs.b, request, fusions)
    return kernel and launch_gemm(True, inputs, spec, kernel)["out"][0]


def _gemm(m_grouped: bool, inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    request = Request.of(m_grouped, spec, ffi.target_capability())
    a, b, add_to = inputs.a, inputs.b, inputs.add_to
    if add_to is None:
        kernel = choose_kernel(a, b, request)
        warn_if_slow(a, b, request, kernel)
        return launch_gemm(m_grouped, inputs, spec, kernel)["out"]
    unpadded = rows_of(b) % 8 == 0 and (m_grouped or rows_of(a) % 8 == 0)
    if unpadded and (in_place := choose_fused(a, b, request, Fusions(accumulates=True))):
        warn_if_slow(a, b, request, in_place)
        return launch_gemm(m_grouped, inputs, spec, in_place)["out"]
    product = _gemm(m_grouped, inputs._replace(add_to=None), spec._replace(out_dtype=F32))
    return (product + add_to.astype(F32)).astype(spec.out_dtype)


def launch_gemm(
    m_grouped: bool,
    inputs: GemmInputs,
    spec: GemmSpec,
    kernel: KernelChoice,
    *,
    b_second: Operand | None = None,
    token_of_row: jax.Array | None = None,
    operands: Mapping[str, jax.Array | None] | None = None,
    results: Mapping[str, jax.ShapeDtypeStruct | None] | None = None,
    attributes: Mapping[str, object] | None = None,
) -> dict[str, jax.Array]:
    """One call of the handler, whose result "out" is `[G or 1, M, N]`.

    Args:
        b_second: The up weight, where `inputs.b` is the gate's.
        token_of_row: Makes row m of the left operand `inputs.a[token_of_row[m]]`.
        operands, results, attributes: Those that the kernel's fusions add. None removes a result.
    """
    fusions = kernel.fusions
    with jax.named_scope("convert_operands"):
        stack = normalize(inputs.a)
        a, b = convert(stack, normalize(inputs.b), kernel.conversions, m_grouped)
        if b_second is not None:
            _, b_second = convert(stack, normalize(b_second), kernel.conversions, m_grouped)
        if b_second is not None and b.scale is not None and b_second.scale is not None:
            axis = 1 if fusions.halves == "b_along_n" or is_transposed(b) else 2
            b = replace(b, scale=jnp.concatenate([b.scale, b_second.scale], axis))
        if kernel.is_cutlass and a.group_scale is not None:  # it reads one for each row
            each_row = jnp.broadcast_to(a.group_scale, (len(a.group_scale), rows_of(a)))
            a = replace(a, group_scale=each_row)
    halves = 2 if fusions.halves == "b_along_n" else 1
    rows, cols = rows_of(inputs.a), halves * rows_of(inputs.b)
    rows, padded_rows = (rows, rows_of(a)) if token_of_row is None else (len(token_of_row),) * 2
    batch = 1 if m_grouped else len(inputs.bounds)
    types = {
        "out": jax.ShapeDtypeStruct((batch * padded_rows, round_up(cols, 8)), spec.out_dtype),
        "scratch": jax.ShapeDtypeStruct((kernel.scratch_words,), jnp.int32),
        **(results or {}),
    }
    buffers = {
        **ffi.operand_buffers("a", a),
        **ffi.operand_buffers("b", b),
        "bounds": inputs.bounds,
        "bias": pad_group_vector(inputs.bias, halves * rows_of(b)),
        "b_second": None if b_second is None else b_second.data,
        "a_gather": token_of_row,
        "add_to": None if inputs.add_to is None else inputs.add_to.reshape(-1, cols),
        **(operands or {}),
    }
    options = {
        **ffi.operand_attributes("a", a, kernel.conversions[0].planes),
        **ffi.operand_attributes("b", b, kernel.conversions[1].planes),
        **({"halves": fusions.halves} if fusions.halves else {}),
        **(ffi.activation_attributes(fusions.activation) if fusions.activation else {}),
        **(attributes or {}),
        **ffi.capability_attributes(),
        "grouping": "m" if m_grouped else "k",
        "fast_accum": bool(spec.fast_accum),
        "full_precision": spec.full_precision,
        "zero_padding": spec.zero_padding and not fusions.accumulates,
        "kernel": named_kernel() or "",
        "planned": kernel.name,  # for readers of the program; the handler chooses for its own GPU
    }
    wanted = {name: result for name, result in types.items() if result is not None}
    in_place = {"add_to": "out"} if fusions.accumulates else None
    arrays = ffi.call(ffi.GEMM, buffers, wanted, options, in_place)
    if (out := arrays.get("out")) is not None:
        arrays["out"] = out.reshape(batch, -1, out.shape[1])[:, :rows, :cols]
    return arrays
