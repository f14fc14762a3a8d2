"""Quantization as FFI calls."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.ffi import pad_axis
from jax_sgmm._src.core import swizzle
from jax_sgmm._src.core.activations import HALVES
from jax_sgmm._src.core.arithmetic import ceil_div, round_up
from jax_sgmm._src.core.formats import F32, Format
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.recipes import BEFORE_UPCAST
from jax_sgmm._src.core.specs import QuantizeInputs, QuantizeResult, QuantizeSpec
from jax_sgmm._src.core.tiles import TILE

PIECE = 16  # the elements that a thread quantizes at a time


class _Extent(NamedTuple):
    """An output of shape `[batch, out_rows, length]`.

    If each row has one scale, those are `[scaled_groups, out_rows, 1]`.
    """

    batch: int
    out_rows: int
    length: int
    scaled_groups: int


def quantize(inputs: QuantizeInputs, spec: QuantizeSpec) -> QuantizeResult:
    """See `Backend.quantize`."""
    if inputs.dy is not None and inputs.dy.dtype != inputs.x.dtype:
        return _quantize_mixed_gradient(inputs, spec)
    joined = spec.activation and spec.activation.gated and inputs.up is None
    if joined and inputs.x.shape[-1] % (2 * PIECE):
        return _quantize_unaligned_halves(inputs, spec)
    return launch_quantize(inputs, spec)


def _unquantized(spec: QuantizeSpec) -> QuantizeSpec:
    return spec._replace(rowwise=None, columnwise=None, plain=True)


def _quantize_value(
    value: jax.Array, dbias: jax.Array | None, bounds: jax.Array | None, spec: QuantizeSpec
) -> QuantizeResult:
    """Quantize an already activated `value`: the second pass for inputs that cannot be fused."""
    result = QuantizeResult()
    if spec.rowwise or spec.columnwise:
        cast = QuantizeSpec(spec.rowwise, spec.columnwise, zero_padding=spec.zero_padding)
        result = launch_quantize(QuantizeInputs(value, bounds=bounds), cast)
    return result._replace(plain=value if spec.plain else None, dbias=dbias)


def _quantize_mixed_gradient(inputs: QuantizeInputs, spec: QuantizeSpec) -> QuantizeResult:
    """Take the gradient in float32, then quantize it, where `dy` and `x` differ in dtype.

    The kernel reads one dtype, and rounding `dy` to that of `x` would change the result.
    """
    x, up, dy = jax.tree.map(lambda array: array.astype(F32), (inputs.x, inputs.up, inputs.dy))
    wide = quantize(inputs._replace(x=x, up=up, dy=dy), _unquantized(spec))
    assert wide.plain is not None
    return _quantize_value(wide.plain.astype(inputs.x.dtype), wide.dbias, inputs.bounds, spec)


def _quantize_unaligned_halves(inputs: QuantizeInputs, spec: QuantizeSpec) -> QuantizeResult:
    """Split `x` into gate and up, so that each half gets its own padding.

    A gradient is joined before it is quantized, since the padding would shift its blocks.
    """
    gate, up = jnp.split(inputs.x, 2, axis=-1)
    inputs = inputs._replace(x=gate, up=up)
    if inputs.dy is None:
        return launch_quantize(inputs, spec)
    halves = [launch_quantize(inputs, _unquantized(spec)._replace(half=half)) for half in HALVES]
    joint = jax.tree.map(lambda *both: jnp.concatenate(both, axis=-1), *halves)
    return _quantize_value(joint.plain, joint.dbias, inputs.bounds, spec)


def launch_quantize(
    inputs: QuantizeInputs,
    spec: QuantizeSpec,
    gather: Mapping[str, jax.Array | None] | None = None,
) -> QuantizeResult:
    """One call of the handler. `gather` has the further buffers that take the rows from tokens."""
    x, up, dy, bounds = inputs.x, inputs.up, inputs.dy, inputs.bounds
    halves_shrink = spec.activation and spec.activation.gated and up is None and dy is None
    batch, rows = 1 if bounds is not None else len(x), x.shape[-2]
    if gather and (tokens := gather["gather"]) is not None:
        rows = len(tokens)
    cols = x.shape[-1] // 2 if halves_shrink else x.shape[-1]
    wide = round_up(cols, PIECE)
    groups = batch if bounds is None else len(bounds)
    tiles = batch * ceil_div(rows, TILE) if bounds is None else rows // TILE + groups
    rowwise = _Extent(batch, rows, wide, batch)
    columnwise = _Extent(batch, wide, rows, groups)
    if bounds is not None:
        columnwise = _Extent(tiles, wide, TILE, groups)

    results = _results("rowwise", spec.rowwise, rowwise, groups) | _results(
        "columnwise", spec.columnwise, columnwise, groups
    )
    if spec.swizzled:
        results |= _swizzled("rowwise", spec.rowwise, (rows, cols), tiles)
        results |= _swizzled(
            "columnwise", spec.columnwise, (cols, tiles * TILE), ceil_div(cols, TILE)
        )
    if spec.plain:
        results["plain"] = ShapeDtypeStruct((batch, rows, wide), x.dtype)
    if spec.dbias:
        results["dbias"] = ShapeDtypeStruct((groups, wide), F32)
        results["tile_sums"] = ShapeDtypeStruct((tiles, wide), F32)
    if maxima := _amax_count(spec, results):
        # Counters, the amax values, and one for each token, as `Quantization` lays them out.
        words = 2 + 2 * tiles * ceil_div(wide, TILE) + maxima + (len(x) if gather else 0)
        results["scratch"] = ShapeDtypeStruct((words,), jnp.int32)
    arrays = ffi.call(
        ffi.QUANTIZE,
        {
            **jax.tree.map(_as_aligned_stack, {"x": x, "up": up, "dy": dy}),
            "bounds": bounds,
            **(gather or {}),
        },
        results,
        {"for_up": spec.half == "up", "zero_padding": spec.zero_padding}
        | ({"swizzled": True} if spec.swizzled else {})
        | {"rounds_to_bf16": spec.rounds_to_bf16}
        | ffi.activation_attributes(spec.activation)
        | format_attributes("rowwise", spec.rowwise)
        | format_attributes("columnwise", spec.columnwise),
    )
    if spec.swizzled:
        of_rows, of_columns = _whole(arrays, "rowwise"), _whole(arrays, "columnwise")
        return QuantizeResult(of_rows, of_columns, dbias=arrays.get("dbias"))
    index = slice(None) if bounds is None else 0
    return QuantizeResult(
        _parts(arrays, "rowwise", spec.rowwise, index, rows, cols),
        _parts(arrays, "columnwise", spec.columnwise, slice(None), cols, columnwise.length),
        arrays["plain"][index, :, :cols] if spec.plain else None,
        arrays["dbias"][:, :cols] if spec.dbias else None,
    )


def _as_aligned_stack(array: jax.Array) -> jax.Array:
    return pad_axis(array.reshape(-1, *array.shape[-2:]), 2, round_up(array.shape[-1], PIECE))


def _results(
    axis: str, fmt: Format | None, extent: _Extent, groups: int
) -> dict[str, ShapeDtypeStruct]:
    if fmt is None:
        return {}
    batch, out_rows, length, scaled_groups = extent
    results = {axis: ShapeDtypeStruct((batch, out_rows, round_up(length, PIECE)), fmt.element)}
    if fmt.has_group_scale:
        results[f"{axis}_group_scale"] = ShapeDtypeStruct((groups,), F32)
    match fmt.block:
        case (_, None):
            results[f"{axis}_row_scale"] = ShapeDtypeStruct((scaled_groups, out_rows, 1), F32)
        case (int(height), int(width)):
            shape = (batch, ceil_div(out_rows, height), ceil_div(length, width))
            results[f"{axis}_scale"] = ShapeDtypeStruct(shape, fmt.scale_dtype)
    return results


def _swizzled(
    axis: str, fmt: Format | None, shape: tuple[int, int], atom_rows: int
) -> dict[str, ShapeDtypeStruct]:
    """What replaces the elements and block scales of `_results`, as in `core/swizzle.py`."""
    if fmt is None:
        return {}
    scale = swizzle.scale_type(fmt, atom_rows, shape[1])
    return {axis: ShapeDtypeStruct(shape, fmt.element), f"{axis}_scale": scale}


def _whole(arrays: dict[str, jax.Array], axis: str) -> Parts | None:
    if axis not in arrays:
        return None
    return Parts(arrays[axis], arrays[f"{axis}_scale"], arrays.get(f"{axis}_group_scale"))


def _amax_count(spec: QuantizeSpec, results: Mapping[str, ShapeDtypeStruct]) -> int:
    """How many scales of a row or a group the results have, under the rule "amax"."""
    return sum(
        results[f"{axis}_group_scale" if fmt.has_group_scale else f"{axis}_row_scale"].size
        for axis, fmt in (("rowwise", spec.rowwise), ("columnwise", spec.columnwise))
        if fmt and fmt.rule == "amax"
    )


def _parts(
    arrays: dict[str, jax.Array],
    axis: str,
    fmt: Format | None,
    index: int | slice,
    out_rows: int,
    length: int,
) -> Parts | None:
    """An output without its padding."""
    if fmt is None:
        return None
    scale = arrays.get(f"{axis}_scale", arrays.get(f"{axis}_row_scale"))
    if scale is not None and fmt.block is not None:
        scale = scale[index, : ceil_div(out_rows, fmt.block[0])]
    return Parts(arrays[axis][index, :out_rows, :length], scale, arrays.get(f"{axis}_group_scale"))


def format_attributes(axis: str, fmt: Format | None) -> dict[str, object]:
    """The attributes that tell a handler the format of its result `axis`."""
    if fmt is None:
        return {}
    height, width = BEFORE_UPCAST.get(fmt, fmt).block or (1, None)
    return {
        f"{axis}_rule": fmt.rule,
        f"{axis}_block": np.int32(width or 0),
        f"{axis}_square": height > 1,
    }
