"""The M-grouped and the K-grouped GEMM as FFI calls."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import convert, normalize, pad_group_vector, rows_of
from jax_sgmm._src.backends.cuda.plan import named_kernel, plan_gemm
from jax_sgmm._src.core.arithmetic import round_up
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.specs import GemmInputs, GemmSpec


def m_grouped_gemm(inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    """See `Backend.m_grouped_gemm`."""
    return _gemm(True, inputs, spec)[0]


def k_grouped_gemm(inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    """See `Backend.k_grouped_gemm`."""
    return _gemm(False, inputs, spec)


def _gemm(m_grouped: bool, inputs: GemmInputs, spec: GemmSpec) -> jax.Array:
    a, b, bounds, bias = inputs.a, inputs.b, inputs.bounds, inputs.bias
    rows, cols = rows_of(a), rows_of(b)
    kernel, capability = named_kernel(), ffi.target_capability()
    plan = plan_gemm(a, b, m_grouped=m_grouped, capability=capability, kernel=kernel)
    with jax.named_scope("convert_operands"):
        a, b = convert(normalize(a), normalize(b), plan.conversions, m_grouped)
    batch, pitch = 1 if m_grouped else len(bounds), round_up(cols, 8)
    out = ffi.call(
        ffi.GEMM,
        {
            **_buffers("a", a),
            **_buffers("b", b),
            "bounds": bounds,
            "bias": pad_group_vector(bias, rows_of(b)),
        },
        {
            "out": jax.ShapeDtypeStruct((batch * rows_of(a), pitch), spec.out_dtype),
            "scratch": jax.ShapeDtypeStruct((plan.scratch_words,), jnp.int32),
        },
        **_attributes("a", a),
        **_attributes("b", b),
        ragged=ffi.M_GROUPED if m_grouped else ffi.K_GROUPED,
        fast_accum=bool(spec.fast_accum),
        full_precision=spec.full_precision,
        define_dead=spec.define_dead,
        kernel=kernel or "",
    )["out"]
    return out.reshape(batch, -1, pitch)[:, :rows, :cols]


def _buffers(side: str, operand: Operand) -> dict[str, jax.Array | None]:
    return {
        side: operand.data,
        f"{side}_scale": operand.scale,
        f"{side}_factor": operand.group_scale,
    }


def _attributes(side: str, operand: Operand) -> dict[str, Any]:
    rows, k = operand.block or (0, 0)
    return {
        f"{side}_layout": ffi.LAYOUTS[operand.layout],
        f"{side}_block_rows": np.int32(rows),
        f"{side}_block_depth": np.int32(k or 0),
    }
