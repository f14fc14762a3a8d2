"""The GEMM that contracts the rows of a 4-bit stack as it is stored: dgrad of a frozen weight."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import normalize, pad_group_vector, with_e8m0_scales
from jax_sgmm._src.backends.cuda.gemm import gemm_attributes
from jax_sgmm._src.backends.cuda.kernel_choice import named_kernel
from jax_sgmm._src.core.dequantization import dequantize
from jax_sgmm._src.core.formats import BF16, F32
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.specs import GemmInputs, GemmSpec


def transposed_gemm(inputs: GemmInputs, spec: GemmSpec) -> jax.Array | None:
    """See `Backend.transposed_gemm`."""
    a, b, add_to = _in_bfloat16(inputs.a), inputs.b, inputs.add_to
    capability, (groups, k, cols) = ffi.target_capability(), b.data.shape
    # A group scale for each stored row would lie along the contracted axis.
    has_row_scales = b.group_scale is not None and b.group_scale.shape[1] > 1
    if a is None or capability is None or named_kernel() or has_row_scales or k % 8 or cols % 32:
        return None
    if b.scale is None or b.block is None or b.block[0] != 1 or b.block[1] is None:
        return None
    rows, scales = a.data.shape[1], (b.scale.dtype.name, b.block[1], 1)
    found = ffi.extension().select_gemm(
        capability,
        "",
        True,
        (BF16.name, a.layout.name, (1, 1, rows, k), None),
        (b.data.dtype.name, b.layout.name, (1, groups, cols, k), scales),
        (False, "", spec.out_dtype.name, add_to is not None, None, False),
    )
    if not found:
        return None
    buffers = {
        **ffi.operand_buffers("a", a),
        **ffi.operand_buffers("b", b),
        "bounds": inputs.bounds,
        "bias": pad_group_vector(inputs.bias, cols),
        "add_to": add_to,
    }
    results = {
        "out": jax.ShapeDtypeStruct((rows, cols), spec.out_dtype),
        "scratch": jax.ShapeDtypeStruct((found[1],), jnp.int32),
    }
    attributes = {
        **ffi.operand_attributes("a", a),
        **ffi.operand_attributes("b", b),
        **gemm_attributes(
            True, spec._replace(zero_padding=spec.zero_padding and add_to is None), found[0]
        ),
    }
    in_place = None if add_to is None else {"add_to": "out"}
    return ffi.call(ffi.GEMM, buffers, results, attributes, in_place)["out"]


def _in_bfloat16(a: Operand) -> Operand | None:
    """`a` as a stack of one in bfloat16, beside any group scale, or None if that loses bits."""
    if a.format is not None and a.format.power_of_two and a.format.scale_dtype == F32:
        a = with_e8m0_scales(a)
    a = normalize(a)
    if a.format is None:
        return a if a.data.dtype == BF16 else None
    if not a.format.fits_bfloat16:
        return None
    return Operand(dequantize(replace(a, group_scale=None), BF16), group_scale=a.group_scale)
