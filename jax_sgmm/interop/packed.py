"""Transformer Engine's MXFP8 form for members that differ in both dimensions."""

import functools
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src import ops
from jax_sgmm._src.api.quantization import check_axes
from jax_sgmm._src.core import checks, groups, meshes
from jax_sgmm._src.core.activations import ActivationName, find_activation
from jax_sgmm._src.core.formats import E4M3, FP8
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.specs import PackedInputs, PackedSpec
from jax_sgmm._src.core.tiles import TILE
from jax_sgmm.interop.storage import HostOrDeviceArray

Packed = tuple[jax.Array, jax.Array]  # data and scale

_BLOCK = 32
_MAX_SIZE = checks.MAX_DIMENSION * TILE  # runs of TILE elements are counted in 32 bits


@overload
def quantize_packed(
    flat: ArrayLike,
    rows: Integers,
    cols: Integers,
    *,
    axis: int = ...,
    activation: ActivationName | None = ...,
    x: ArrayLike | None = ...,
    dtype: DTypeLike | None = ...,
    swizzle: bool = ...,
) -> Packed: ...


@overload
def quantize_packed(
    flat: ArrayLike,
    rows: Integers,
    cols: Integers,
    *,
    axis: tuple[int, ...],
    activation: ActivationName | None = ...,
    x: ArrayLike | None = ...,
    dtype: DTypeLike | None = ...,
    swizzle: bool = ...,
) -> tuple[Packed, ...]: ...


def quantize_packed(
    flat: ArrayLike,
    rows: Integers,
    cols: Integers,
    *,
    axis: int | tuple[int, ...] = -1,
    activation: ActivationName | None = None,
    x: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    swizzle: bool = False,
) -> Packed | tuple[Packed, ...]:
    """Quantize to MXFP8 row-major `rows[g] x cols[g]` members that follow one another in `flat`.

    A member whose dimensions are negative or not multiples of 128, or that would overrun `flat`,
    ends the list. Both results are zero bytes after the last member.

    Args:
        flat: The members, or with `x` a gradient of the same layout.
        rows: `[G]`, which may stay on the device.
        cols: Likewise.
        axis: The members' axis along which blocks of 32 run, or a tuple of both.
        activation: Applied to `flat`, or with `x` the one whose derivative multiplies it.
        x: The input of the activation.
        dtype: `float8_e4m3fn` (the default) or `float8_e5m2`.
        swizzle: Lays each member's scales out in 128x4 tiles.

    Returns:
        `(data, scale)`, or a tuple of such pairs for a tuple of axes. `data` keeps the layout of
        `flat`. `scale` is flat E8M0: each member's `[rows, cols/32]` or `[rows/32, cols]`, or with
        `swizzle` the tiles of `[rows, cols/32]` or `[cols, rows/32]`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> data, scale = interop.quantize_packed(jnp.ones(128 * 256), rows=[128], cols=[256])
        >>> data.shape, scale.shape
        ((32768,), (1024,))
    """
    values, function = _check_flat("flat", flat), find_activation(activation)
    if function is not None and function.gated:
        raise ValueError(f"activation {activation!r} is gated, but packed members take a plain one")
    if x is not None:
        if function is None:
            raise ValueError("x was given without activation, whose input it is; pass both")
        x = _check_flat("x", x)
        checks.check_shape("x", jnp.shape(x), values.shape, "like flat")
    capacity = values.size // TILE**2
    heights, widths = _in_tiles("rows", rows, capacity), _in_tiles("cols", cols, capacity)
    checks.check_shape("cols", widths.shape, heights.shape, "like rows")
    element = E4M3 if dtype is None else checks.as_dtype("dtype", dtype, FP8)
    directions = check_axes(axis, 2)
    spec = PackedSpec(element, True in directions, False in directions, function, bool(swizzle))
    rowwise, columnwise = _quantize(
        *((values, None) if x is None else (x, values)), heights, widths, spec
    )
    results = tuple(rowwise if is_rowwise else columnwise for is_rowwise in directions)
    return results if isinstance(axis, tuple | list) else results[0]


def _check_flat(name: str, value: ArrayLike) -> HostOrDeviceArray:
    array = checks.typed_array(name, value, checks.FLOATS)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one axis, but has shape {array.shape}; pass .ravel()")
    if array.size > _MAX_SIZE:
        raise ValueError(f"{name} has {array.size} elements, past {_MAX_SIZE}; split the call")
    return array


def _in_tiles(name: str, value: Integers, capacity: int) -> HostOrDeviceArray:
    """Int32 dimensions in tiles: -1 for an illegal one, and at most one more than can fit."""
    lengths = groups.integers(name, value)
    if lengths.ndim != 1:
        raise ValueError(f"{name} must be [G], but has shape {lengths.shape}")
    checks.check_group_count(name, len(lengths))
    if lengths.dtype.itemsize < 4:
        lengths = lengths.astype(np.int32)
    tiles = groups.clip_to_int32(lengths // TILE, -1, capacity + 1)
    if isinstance(lengths, jax.Array):
        return jnp.where(lengths % TILE == 0, tiles, -1)
    return np.where(lengths % TILE == 0, tiles, -1)


def _members(heights: jax.Array, widths: jax.Array, capacity: int) -> jax.Array:
    """The table that a backend takes, in which members after the end of the list are empty."""
    too_much = capacity + 1
    fits = (widths == 0) | (heights <= capacity // jnp.maximum(widths, 1))
    areas = jnp.where((heights >= 0) & (widths >= 0) & fits, heights * widths, too_much)
    ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, too_much), areas)
    live = (ends <= capacity) & (areas > 0)
    heights, widths, areas = (jnp.where(live, value, 0) for value in (heights, widths, areas))
    return jnp.stack([jnp.cumsum(areas, dtype=jnp.int32) - areas, heights, widths], axis=1)


@functools.partial(jax.jit, static_argnums=4)
def _quantize(
    x: jax.Array, dy: jax.Array | None, heights: jax.Array, widths: jax.Array, spec: PackedSpec
) -> list[Packed | None]:
    x, dy = meshes.untagged((x, dy))
    size, (heights, widths) = x.size, map(meshes.replicate, (heights, widths))
    x, dy = jax.tree.map(lambda array: jnp.pad(array, (0, -size % TILE**2)), (x, dy))
    members = _members(heights, widths, size // TILE**2)
    result = ops.quantize_packed(PackedInputs(x, dy, members), spec)
    return [
        (parts.data[:size], parts.scale[: size // _BLOCK])
        if parts is not None and parts.scale is not None
        else None
        for parts in (result.rowwise, result.columnwise)
    ]
