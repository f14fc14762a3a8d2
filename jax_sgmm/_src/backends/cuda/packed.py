"""MXFP8 quantization of packed members as an FFI call."""

import jax
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.quantizer import quantize
from jax_sgmm._src.core.formats import E8M0
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.specs import (
    PackedInputs,
    PackedSpec,
    QuantizeInputs,
    QuantizeResult,
    QuantizeSpec,
)
from jax_sgmm._src.core.tiles import TILE


def quantize_packed(inputs: PackedInputs, spec: PackedSpec) -> QuantizeResult:
    """See `Backend.quantize_packed`."""
    x, dy, members = inputs
    if dy is not None and dy.dtype != x.dtype:
        gradient = QuantizeSpec(activation=spec.activation, plain=True)
        stacks = QuantizeInputs(x.reshape(1, -1, TILE), dy=dy.reshape(1, -1, TILE))
        value = quantize(stacks, gradient)
        assert value.plain is not None
        flat = PackedInputs(value.plain.ravel(), None, members)
        return quantize_packed(flat, spec._replace(activation=None))
    tiles, results = x.size // TILE**2, {}
    for axis in ["rowwise"] * spec.rowwise + ["columnwise"] * spec.columnwise:
        results[axis] = ShapeDtypeStruct((tiles, TILE**2), spec.element)
        results[f"{axis}_scale"] = ShapeDtypeStruct((tiles, TILE**2 // 32), E8M0)
    arrays = ffi.call(
        ffi.QUANTIZE_PACKED,
        {
            **jax.tree.map(lambda flat: flat.reshape(tiles, -1), {"x": x, "dy": dy}),
            "members": members,
        },
        results,
        {"element": spec.element.name, "swizzle": bool(spec.swizzle)}
        | ffi.activation_attributes(spec.activation),
    )
    rowwise, columnwise = (
        Parts(arrays[axis].ravel(), arrays[f"{axis}_scale"].ravel(), None)
        if axis in arrays
        else None
        for axis in ("rowwise", "columnwise")
    )
    return QuantizeResult(rowwise, columnwise)
