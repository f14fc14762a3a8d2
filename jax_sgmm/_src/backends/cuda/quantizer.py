"""Quantization as FFI calls."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.ffi import pad_axis, round_up
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.recipes import Target
from jax_sgmm._src.core.specs import QuantizeResult, QuantizeSpec
from jax_sgmm._src.core.tiles import TILE

PIECE = 16  # the elements that a thread quantizes at a time


class _Extent(NamedTuple):
    """An output: `members` x `lines` lines of `length`, whose line scales have `owners`."""

    members: int
    lines: int
    length: int
    owners: int


def quantize(
    x: jax.Array,
    up: jax.Array | None,
    dy: jax.Array | None,
    bounds: jax.Array | None,
    spec: QuantizeSpec,
) -> QuantizeResult:
    if dy is not None and dy.dtype != x.dtype:
        return _quantize_mixed_gradient(x, up, dy, bounds, spec)
    if spec.activation and spec.activation.gated and up is None and x.shape[-1] % (2 * PIECE):
        return _quantize_unaligned_halves(x, dy, bounds, spec)
    return _launch(x, up, dy, bounds, spec)


def _unquantized(spec: QuantizeSpec) -> QuantizeSpec:
    return spec._replace(last=None, first=None, plain=True)


def _quantize_value(
    value: jax.Array, dbias: jax.Array | None, bounds: jax.Array | None, spec: QuantizeSpec
) -> QuantizeResult:
    """The second of two passes, for the inputs that the kernel cannot fuse."""
    result = QuantizeResult(None, None, None, None)
    if spec.last or spec.first:
        cast = QuantizeSpec(spec.last, spec.first, define_dead=spec.define_dead)
        result = _launch(value, None, None, bounds, cast)
    return result._replace(plain=value if spec.plain else None, dbias=dbias)


def _quantize_mixed_gradient(
    x: jax.Array, up: jax.Array | None, dy: jax.Array, bounds: jax.Array | None, spec: QuantizeSpec
) -> QuantizeResult:
    """The kernel reads one dtype, and rounding `dy` to that of `x` would change the result."""
    wide_x, wide_up, wide_dy = jax.tree.map(lambda array: array.astype(F32), (x, up, dy))
    wide = quantize(wide_x, wide_up, wide_dy, bounds, _unquantized(spec))
    assert wide.plain is not None
    return _quantize_value(wide.plain.astype(x.dtype), wide.dbias, bounds, spec)


def _quantize_unaligned_halves(
    x: jax.Array, dy: jax.Array | None, bounds: jax.Array | None, spec: QuantizeSpec
) -> QuantizeResult:
    """Each half needs its own padding, which must not shift the blocks of a joint gradient."""
    gate, up = jnp.split(x, 2, axis=-1)
    if dy is None:
        return _launch(gate, up, None, bounds, spec)
    halves = [
        _launch(gate, up, dy, bounds, _unquantized(spec)._replace(half=half))
        for half in ("gate", "up")
    ]
    joint = jax.tree.map(lambda *both: jnp.concatenate(both, axis=-1), *halves)
    return _quantize_value(joint.plain, joint.dbias, bounds, spec)


def _launch(
    x: jax.Array,
    up: jax.Array | None,
    dy: jax.Array | None,
    bounds: jax.Array | None,
    spec: QuantizeSpec,
) -> QuantizeResult:
    halves_shrink = spec.activation and spec.activation.gated and up is None and dy is None
    members, rows = 1 if bounds is not None else len(x), x.shape[-2]
    cols = x.shape[-1] // 2 if halves_shrink else x.shape[-1]
    wide = round_up(cols, PIECE)
    groups = members if bounds is None else len(bounds)
    tiles = members * -(-rows // TILE) if bounds is None else rows // TILE + groups
    last = _Extent(members, rows, wide, members)
    first = _Extent(members, wide, rows, groups)
    if bounds is not None:
        first = _Extent(tiles, wide, TILE, groups)

    results = _results("last", spec.last, last, groups) | _results(
        "first", spec.first, first, groups
    )
    if spec.plain:
        results["plain"] = ShapeDtypeStruct((members, rows, wide), x.dtype)
    if spec.dbias:
        results["dbias"] = ShapeDtypeStruct((groups, wide), F32)
        results["tile_sums"] = ShapeDtypeStruct((tiles, wide), F32)
    arrays = ffi.call(
        ffi.QUANTIZE,
        {**jax.tree.map(_as_aligned_stack, {"x": x, "up": up, "dy": dy}), "bounds": bounds},
        results,
        for_up=spec.half == "up",
        define_dead=spec.define_dead,
        **ffi.activation_attributes(spec.activation),
        **_target_attributes("last", spec.last),
        **_target_attributes("first", spec.first),
    )
    member = slice(None) if bounds is None else 0
    return QuantizeResult(
        _parts(arrays, "last", spec.last, member, rows, cols),
        _parts(arrays, "first", spec.first, slice(None), cols, first.length),
        arrays["plain"][member, :, :cols] if spec.plain else None,
        arrays["dbias"][:, :cols] if spec.dbias else None,
    )


def _as_aligned_stack(array: jax.Array) -> jax.Array:
    return pad_axis(array.reshape(-1, *array.shape[-2:]), 2, round_up(array.shape[-1], PIECE))


def _results(
    axis: str, target: Target | None, extent: _Extent, groups: int
) -> dict[str, ShapeDtypeStruct]:
    if target is None:
        return {}
    members, lines, length, owners = extent
    results = {axis: ShapeDtypeStruct((members, lines, round_up(length, PIECE)), target.element)}
    if target.recipe.has_group_scale:
        results[f"{axis}_group_scale"] = ShapeDtypeStruct((groups,), F32)
    match target.block:
        case (_, None):
            results[f"{axis}_line_scale"] = ShapeDtypeStruct((owners, lines, 1), F32)
        case (int(height), int(width)):
            shape = (members, -(-lines // height), -(-length // width))
            results[f"{axis}_scale"] = ShapeDtypeStruct(shape, target.recipe.scale_dtype)
    return results


def _parts(
    arrays: dict[str, jax.Array],
    axis: str,
    target: Target | None,
    member: int | slice,
    lines: int,
    length: int,
) -> Parts | None:
    """An output without its padding."""
    if target is None:
        return None
    scale = arrays.get(f"{axis}_scale", arrays.get(f"{axis}_line_scale"))
    if scale is not None and target.block is not None:
        scale = scale[member, : -(-lines // target.block[0])]
    return Parts(arrays[axis][member, :lines, :length], scale, arrays.get(f"{axis}_group_scale"))


def _target_attributes(axis: str, target: Target | None) -> dict[str, Any]:
    if target is None:
        return {}
    height, width = target.block or (1, None)
    return {
        f"{axis}_rule": target.recipe.rule,
        f"{axis}_block": np.int32(width or 0),
        f"{axis}_square": height > 1,
    }
