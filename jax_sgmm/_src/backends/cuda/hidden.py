"""dact as an FFI call. A dgrad that has it in its epilogue takes the same buffers."""

import jax
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.quantizer import format_attributes
from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.routes import at_choices, at_rows
from jax_sgmm._src.core.specs import (
    HiddenInputs,
    HiddenResult,
    HiddenSpec,
    QuantizeResult,
    QuantizeSpec,
)
from jax_sgmm._src.core.tiles import TILE


def hidden_gradient(inputs: HiddenInputs, spec: HiddenSpec) -> HiddenResult:
    """See `ops.hidden_gradient`."""
    assert inputs.dh is not None
    operands, results, attributes = buffers(inputs, spec, inputs.dh.shape[1])
    attributes |= ffi.activation_attributes(spec.activation)
    arrays = ffi.call(ffi.HIDDEN_GRADIENT, operands | {"dh": inputs.dh}, results, attributes)
    return results_of(arrays, inputs, spec)


def _forms_by_name(spec: HiddenSpec) -> dict[str, QuantizeSpec]:
    """The results by name: "dx" and "dup" are the gradients of the preactivation's arrays."""
    return dict(zip(("dx", "dup"), spec.gradients, strict=False)) | {"hidden": spec.hidden}


def buffers(
    inputs: HiddenInputs, spec: HiddenSpec, width: int
) -> tuple[dict[str, jax.Array | None], dict[str, ShapeDtypeStruct], dict[str, object]]:
    """The operands, result types and attributes of dact on hidden rows of `width`."""
    (x, *up), _, bounds, routes, router_weights = inputs
    rows, tile_count = len(x), tiles.tile_count(len(x), len(bounds))
    results, attributes = {}, dict[str, object](weigh_hidden=spec.weigh_hidden)
    for name, forms in _forms_by_name(spec).items():
        cols = x.shape[1] if name == "dx" else width
        if forms.plain:
            results[name] = ShapeDtypeStruct((rows, cols), x.dtype)
        for axis, fmt, shape in (
            ("rowwise", forms.rowwise, (1, rows, cols)),
            ("columnwise", forms.columnwise, (tile_count, cols, TILE)),
        ):
            if fmt is not None:
                results[f"{name}_{axis}"] = ShapeDtypeStruct(shape, fmt.element)
            if fmt is not None and fmt.is_upcast:
                attributes |= format_attributes(f"{name}_{axis}", fmt)
            if fmt is not None and fmt.block is not None:
                results[f"{name}_{axis}_scale"] = ShapeDtypeStruct(
                    fmt.scale_shape(shape), fmt.scale_dtype
                )
    row_weights = None
    if routes is not None and router_weights is not None:
        row_weights = at_rows(router_weights, routes).astype(F32)
        # The parts of `h . dh` from each tile of columns.
        results["router_weight_grads"] = ShapeDtypeStruct((rows, ceil_div(width, TILE)), F32)
    if any(forms.dbias for forms in spec.gradients):
        bias_cols = x.shape[1] * (1 + len(up))
        results["dbias"] = ShapeDtypeStruct((len(bounds), bias_cols), F32)
        results["tile_sums"] = ShapeDtypeStruct((tile_count, bias_cols), F32)
    operands = {
        "x": x,
        "up": up[0] if up else None,
        "router_weights": row_weights,
        "bounds": bounds,
    }
    return operands, results, attributes


def results_of(
    arrays: dict[str, jax.Array], inputs: HiddenInputs, spec: HiddenSpec
) -> HiddenResult:
    """The result from the `arrays` of a call with those `buffers`."""
    cols = inputs.preactivation[0].shape[1]

    def result(name: str, forms: QuantizeSpec) -> QuantizeResult:
        def parts(axis: str, index: int | slice) -> Parts:
            data, scale = arrays[f"{name}_{axis}"], arrays.get(f"{name}_{axis}_scale")
            return Parts(data[index], None if scale is None else scale[index], None)

        first = cols if name == "dup" else 0
        return QuantizeResult(
            forms.rowwise and parts("rowwise", 0),
            forms.columnwise and parts("columnwise", slice(None)),
            arrays.get(name),
            arrays["dbias"][:, first : first + cols] if forms.dbias else None,
        )

    *gradients, hidden = (result(*pair) for pair in _forms_by_name(spec).items())
    drouter_weights = None
    if inputs.routes is not None and spec.drouter_weights:
        drouter_weights = at_choices(
            arrays["router_weight_grads"], inputs.routes.row_of_choice
        ).sum(axis=-1)
    return HiddenResult(tuple(gradients), hidden, drouter_weights)
