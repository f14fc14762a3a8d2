"""The backward pass between a layer's two projections as an FFI call."""

from collections.abc import Callable
from typing import Any

import jax
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.quantizer import PIECE, quantize
from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.formats import BF16, F32, Format, ungated_dtype
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128, MXFP8
from jax_sgmm._src.core.routes import at_choices, at_rows
from jax_sgmm._src.core.specs import (
    HiddenInputs,
    HiddenResult,
    HiddenSpec,
    QuantizeInputs,
    QuantizeResult,
    QuantizeSpec,
)
from jax_sgmm._src.core.tiles import TILE


def hidden_gradient(inputs: HiddenInputs, spec: HiddenSpec) -> HiddenResult | None:
    """See `ops.hidden_gradient`. It declines what the quantizer alone does as fast."""
    (x, *up), dh, *_ = inputs
    if dh is None or dh.dtype != ungated_dtype(x.dtype) or dh.shape[1] % PIECE:
        return None
    if inputs.gates is None and not (up or spec.hidden.columnwise or spec.hidden.plain):
        return None

    def launch(operands: Any, results: Any, **attributes: Any) -> dict[str, jax.Array]:
        attributes |= ffi.activation_attributes(spec.activation)
        return ffi.call(ffi.HIDDEN_GRADIENT, operands | {"dh": dh}, results, **attributes)

    return hidden_gradient_by(launch, inputs, spec, dh.shape[1])


def suits_epilogue(inputs: HiddenInputs, spec: HiddenSpec, fmt: Format | None) -> bool:
    """Whether the epilogue of a GEMM in `fmt` could write all that is wanted, in that format."""
    return (
        spec.activation is not None
        and inputs.preactivation[0].dtype == BF16
        and len({forms.rowwise for forms in spec.gradients}) == 1
        and all(
            {forms.rowwise, forms.columnwise} <= {None, fmt}
            and not ((fmt and forms.plain) or forms.dbias or forms.zero_padding)
            for forms in (*spec.gradients, spec.hidden)
        )
    )


def hidden_gradient_by(
    launch: Callable[..., dict[str, jax.Array]], inputs: HiddenInputs, spec: HiddenSpec, cols: int
) -> HiddenResult | None:
    """`launch(operands, results, **attributes)` adds the activation, and a `dh` `cols` wide."""
    (x, *up), _, bounds, routes, gates = inputs
    rows = len(x)
    wanted = dict(zip(["dx", "dup"], spec.gradients, strict=False)) | {"hidden": spec.hidden}
    widths = {"dx": x.shape[1], "dup": cols, "hidden": cols}
    # The kernel writes the other formats' values unquantized, for a second pass.
    late = {name for name in wanted if not _is_fused(wanted[name], cols, widths[name] > cols)}
    late |= {"dx", "dup"} if up and wanted["dx"].rowwise != wanted["dup"].rowwise else set()
    if late and gates is None:
        return None
    results: dict[str, ShapeDtypeStruct] = {}
    for name, forms in wanted.items():
        forms = QuantizeSpec(plain=True) if name in late else forms
        results |= _results(name, forms, ShapeDtypeStruct((rows, widths[name]), x.dtype), bounds)
    if gates is not None:
        results["gate_sums"] = ShapeDtypeStruct((rows, ceil_div(cols, TILE)), F32)
    if any(forms.dbias for forms in spec.gradients):
        bias_cols = x.shape[1] * (1 + len(up))
        results["dbias"] = ShapeDtypeStruct((len(bounds), bias_cols), F32)
        results["tile_sums"] = ShapeDtypeStruct(
            (tiles.tile_count(rows, len(bounds)), bias_cols), F32
        )
    row_gates = None if routes is None or gates is None else at_rows(gates, routes).astype(F32)
    arrays = launch(
        {"x": x, "up": up[0] if up else None, "gates": row_gates, "bounds": bounds},
        results,
        gate_hidden=spec.gate_hidden,
        zero_unused_tiles=any(forms.zero_padding for forms in wanted.values()),
    )

    def collect(name: str) -> QuantizeResult:
        forms, first = wanted[name], cols if name == "dup" else 0
        if name in late:
            result = quantize(
                QuantizeInputs(arrays[name], bounds=bounds), forms._replace(dbias=False)
            )
        else:
            result = _collect(arrays, name, forms)
        dbias = arrays["dbias"][:, first : first + widths[name]] if forms.dbias else None
        return result._replace(dbias=dbias)

    *gradients, hidden = map(collect, wanted)
    dgates = None
    if routes is not None and spec.dgates:
        dgates = at_choices(arrays["gate_sums"], routes.row_of_choice).sum(axis=-1)
    return HiddenResult(tuple(gradients), hidden, dgates)


def _is_fused(forms: QuantizeSpec, cols: int, joined: bool) -> bool:
    """Whether the kernel writes these forms. A rowwise block must not span both halves."""
    local = all(fmt in (None, BLOCKWISE_1X128, MXFP8) for fmt in (forms.rowwise, forms.columnwise))
    whole_blocks = not (local and joined and forms.rowwise and cols % _block(forms.rowwise))
    return local and whole_blocks


def _block(fmt: Format) -> int:
    assert fmt.block is not None and fmt.block[1] is not None
    return fmt.block[1]


def _results(
    name: str, forms: QuantizeSpec, plain: ShapeDtypeStruct, bounds: jax.Array
) -> dict[str, ShapeDtypeStruct]:
    (rows, cols), results = plain.shape, {name: plain} if forms.plain else {}
    for axis, fmt, (*lines, length) in (
        ("rowwise", forms.rowwise, (1, rows, cols)),
        ("columnwise", forms.columnwise, (tiles.tile_count(rows, len(bounds)), cols, TILE)),
    ):
        if fmt is not None:
            scales = (*lines, ceil_div(length, _block(fmt)))
            results[f"{name}_{axis}"] = ShapeDtypeStruct((*lines, length), fmt.element)
            results[f"{name}_{axis}_scale"] = ShapeDtypeStruct(scales, fmt.scale_dtype)
    return results


def _collect(arrays: dict[str, jax.Array], name: str, forms: QuantizeSpec) -> QuantizeResult:
    def parts(axis: str, index: int | slice) -> Parts:
        return Parts(arrays[f"{name}_{axis}"][index], arrays[f"{name}_{axis}_scale"][index], None)

    return QuantizeResult(
        forms.rowwise and parts("rowwise", 0),
        forms.columnwise and parts("columnwise", slice(None)),
        arrays.get(name),
    )
