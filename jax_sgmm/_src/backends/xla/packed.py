"""MXFP8 quantization of members that differ in both dimensions and follow one another.

Every member is a whole number of square tiles. A tile's rows are runs of the flat array, so one
gather of runs gives a stack of tiles, which is quantized like any other stack and gathered back.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.backends.xla import scales
from jax_sgmm._src.backends.xla.quantizer import quantize_stack
from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.activation_math import fused_value
from jax_sgmm._src.core.formats import E8M0
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.recipes import MXFP8
from jax_sgmm._src.core.specs import PackedInputs, PackedSpec, QuantizeResult
from jax_sgmm._src.core.tiles import TILE


class _Places(NamedTuple):
    """For each tile, `[tiles, 1]` facts about its member, all in units of tiles."""

    offset: jax.Array
    rows: jax.Array
    columns: jax.Array
    position: jax.Array  # of this tile within the member
    live: jax.Array


def _places(members: jax.Array, count: int) -> _Places:
    areas = members[:, 1] * members[:, 2]
    ends = jnp.cumsum(areas, dtype=jnp.int32)
    bounds = jnp.stack([ends - areas, ends], axis=1)
    offset, rows, columns = jnp.split(tiles.spread(members, bounds, count), 3, axis=1)
    position = jnp.arange(count, dtype=jnp.int32)[:, None] - offset
    return _Places(offset, jnp.maximum(rows, 1), jnp.maximum(columns, 1), position, rows > 0)


def _gather(runs: jax.Array, index: jax.Array, places: _Places) -> jax.Array:
    return tiles.take_or_zero(runs, jnp.where(places.live, index, len(runs)))


def _to_stack(flat: jax.Array, places: _Places) -> jax.Array:
    """Row-major members as `[tiles, TILE, TILE]`."""
    tile_row, tile_column = jnp.divmod(places.position, places.columns)
    row = tile_row * TILE + jnp.arange(TILE, dtype=jnp.int32)
    run = places.offset * TILE + row * places.columns + tile_column
    return _gather(flat.reshape(-1, TILE), run, places)


def _to_members(stack: jax.Array, places: _Places) -> jax.Array:
    """Tiles of any height and width as flat row-major members."""
    _, height, width = stack.shape
    run = places.position * height + jnp.arange(height, dtype=jnp.int32)
    row, tile_column = jnp.divmod(run, places.columns)
    tile = places.offset + row // height * places.columns + tile_column
    return _gather(stack.reshape(-1, width), tile * height + row % height, places).ravel()


def _swizzle(scale: jax.Array, places: _Places, transposed: bool) -> jax.Array:
    """Scale tiles `[tiles, 128, 4]` in the 128x4 layout of each member or of its transpose."""
    position = places.position
    if transposed:
        position = position % places.rows * places.columns + position // places.rows
    interleaved = scale.reshape(len(scale), 4, 32, 4).swapaxes(1, 2)
    return _gather(interleaved, places.offset + position, places).ravel()


def _quantize_axis(stack: jax.Array, places: _Places, spec: PackedSpec, columnwise: bool) -> Parts:
    def orient(array: jax.Array) -> jax.Array:
        return array.mT if columnwise else array

    parts = quantize_stack(orient(stack), MXFP8._replace(element=spec.element))
    assert parts.scale is not None
    # As bytes, since E8M0 has no zero to put after the last member.
    data, scale = (lax.bitcast_convert_type(part, jnp.uint8) for part in (parts.data, parts.scale))
    data = _to_members(orient(data), places)
    scale = (
        _swizzle(scale, places, columnwise) if spec.swizzle else _to_members(orient(scale), places)
    )
    return Parts(data.view(spec.element), scale.view(E8M0), None)


def quantize_packed(inputs: PackedInputs, spec: PackedSpec) -> QuantizeResult:
    """See `Backend.quantize_packed`."""
    x, dy, members = inputs
    places = _places(members, x.size // TILE**2)
    value = scales.round_to(fused_value(spec.activation, x, None, dy), x.dtype)
    stack = _to_stack(value, places)
    rowwise = _quantize_axis(stack, places, spec, columnwise=False) if spec.rowwise else None
    columnwise = _quantize_axis(stack, places, spec, columnwise=True) if spec.columnwise else None
    return QuantizeResult(rowwise, columnwise)
