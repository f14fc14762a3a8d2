"""The M-grouped and the K-grouped GEMM as FFI calls."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import convert, normalize, pad_group_vector, rows_of
from jax_sgmm._src.backends.cuda.plan import (
    Fusions,
    Plan,
    Request,
    named_kernel,
    plan_fused,
    plan_gemm,
)
from jax_sgmm._src.backends.cuda.slow_plans import warn_if_slow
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


def _request(m_grouped: bool, spec: GemmSpec) -> Request:
    capability = ffi.target_capability() or ffi.HOPPER
    return Request(m_grouped, capability, named_kernel(), spec.full_precision, spec.internal)


def plan_here(
    a: Operand, b: Operand, m_grouped: bool, spec: GemmSpec, fusions: Fusions
) -> Plan | None:
    """The plan with `fusions` for this process's GPUs, or None if they have no such kernel."""
    if ffi.target_capability() is None and not fusions.accumulates:  # which every GPU can do
        return None
    return plan_fused(a, b, _request(m_grouped, spec), fusions)


def _gemm(m_grouped: bool, inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    a, b, add_to = inputs.a, inputs.b, inputs.add_to
    if add_to is None:
        plan = plan_gemm(a, b, _request(m_grouped, spec))
        return launch_gemm(m_grouped, inputs, spec, plan, Fusions(spec.out_dtype))["out"]
    fusions = Fusions(spec.out_dtype, accumulates=True)
    unpadded = rows_of(b) % 8 == 0 and (m_grouped or rows_of(a) % 8 == 0)
    if unpadded and (fused := plan_here(a, b, m_grouped, spec, fusions)):
        operands = {"add_to": add_to.reshape(-1, rows_of(b))}
        return launch_gemm(
            m_grouped, inputs, spec._replace(zero_padding=False), fused, fusions, operands
        )["out"]
    product = _gemm(m_grouped, inputs._replace(add_to=None), spec._replace(out_dtype=F32))
    return (product + add_to.astype(F32)).astype(spec.out_dtype)


def launch_gemm(
    m_grouped: bool,
    inputs: GemmInputs,
    spec: GemmSpec,
    plan: Plan,
    fusions: Fusions,
    operands: Mapping[str, jax.Array | None] | None = None,
    results: Mapping[str, jax.ShapeDtypeStruct | None] | None = None,
    **attributes: Any,
) -> dict[str, jax.Array]:
    """One call of the handler, whose result "out" is `[G or 1, M, N]`.

    `operands` and `results` have the buffers that `fusions` add or replace; None removes one.
    """
    rows, cols = rows_of(inputs.a), rows_of(inputs.b)
    warn_if_slow(inputs.a, inputs.b, _request(m_grouped, spec), plan)
    with jax.named_scope("convert_operands"):
        a, b = convert(normalize(inputs.a), normalize(inputs.b), plan.conversions, m_grouped)
    batch = 1 if m_grouped else len(inputs.bounds)
    types = {
        "out": jax.ShapeDtypeStruct((batch * rows_of(a), round_up(cols, 8)), spec.out_dtype),
        "scratch": jax.ShapeDtypeStruct((plan.scratch_words,), jnp.int32),
        **(results or {}),
    }
    arrays = ffi.call(
        ffi.GEMM,
        {
            **ffi.operand_buffers("a", a),
            **ffi.operand_buffers("b", b),
            "bounds": inputs.bounds,
            "bias": pad_group_vector(inputs.bias, rows_of(b)),
            **(operands or {}),
        },
        {name: result for name, result in types.items() if result is not None},
        {"add_to": "out"} if fusions.accumulates else None,
        **ffi.operand_attributes("a", a, plan.conversions[0].planes),
        **ffi.operand_attributes("b", b, plan.conversions[1].planes),
        **ffi.capability_attributes(),
        **({"halves": fusions.halves} if fusions.halves else {}),
        **(ffi.activation_attributes(fusions.activation) if fusions.activation else {}),
        **attributes,
        grouping="m" if m_grouped else "k",
        fast_accum=bool(spec.fast_accum),
        full_precision=spec.full_precision,
        zero_padding=spec.zero_padding,
        kernel=named_kernel() or "",
        planned=plan.kernel,  # for readers of the program; the handler chooses for its own GPU
    )
    if (out := arrays.get("out")) is not None:
        arrays["out"] = out.reshape(batch, -1, out.shape[1])[:, :rows, :cols]
    return arrays
