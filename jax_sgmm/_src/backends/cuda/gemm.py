"""The two grouped products as FFI calls."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import convert, lines_of, normalize, pad_terms
from jax_sgmm._src.backends.cuda.plan import named_kernel, plan_gemm
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.specs import ProductSpec


def rows_product(
    a: Operand, b: Operand, bounds: jax.Array, bias: jax.Array | None, spec: ProductSpec
) -> jax.Array:
    return _product(True, a, b, bounds, bias, spec)[0]


def contraction_product(
    a: Operand, b: Operand, bounds: jax.Array, bias: jax.Array | None, spec: ProductSpec
) -> jax.Array:
    return _product(False, a, b, bounds, bias, spec)


def _product(
    ragged_rows: bool,
    a: Operand,
    b: Operand,
    bounds: jax.Array,
    bias: jax.Array | None,
    spec: ProductSpec,
) -> jax.Array:
    rows, cols = lines_of(a), lines_of(b)
    kernel, capability = named_kernel(), ffi.target_capability()
    plan = plan_gemm(a, b, m_grouped=ragged_rows, capability=capability, kernel=kernel)
    a, b = convert(normalize(a), normalize(b), plan.conversions, ragged_rows)
    members, pitch = 1 if ragged_rows else len(bounds), ffi.round_up(cols, 8)
    out = ffi.call(
        ffi.PRODUCT,
        {
            **_buffers("a", a),
            **_buffers("b", b),
            "bounds": bounds,
            "bias": pad_terms(bias, lines_of(b)),
        },
        {
            "out": jax.ShapeDtypeStruct((members * lines_of(a), pitch), spec.out_dtype),
            "scratch": jax.ShapeDtypeStruct((plan.scratch_words,), jnp.int32),
        },
        **_attributes("a", a),
        **_attributes("b", b),
        ragged="rows" if ragged_rows else "contraction",
        fast_accum=bool(spec.fast_accum),
        full_precision=spec.full_precision,
        define_dead=spec.define_dead,
        kernel=kernel or "",
    )["out"]
    return out.reshape(members, -1, pitch)[:, :rows, :cols]


def _buffers(side: str, operand: Operand) -> dict[str, jax.Array | None]:
    return {
        side: operand.data,
        f"{side}_scale": operand.scale,
        f"{side}_factor": operand.group_scale,
    }


def _attributes(side: str, operand: Operand) -> dict[str, Any]:
    rows, depth = operand.block or (0, 0)
    return {
        f"{side}_layout": operand.layout.name,
        f"{side}_block_rows": np.int32(rows),
        f"{side}_block_depth": np.int32(depth or 0),
    }
