"""The 128x4 tiles in which Blackwell's tensor cores read block scales."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_sgmm._src.core import checks, tiles
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.formats import E4M3, E8M0
from jax_sgmm.interop.storage import BYTE

# One extent, or an array with an extent for each group.
Extent = TypeVar("Extent", int, np.ndarray, jax.Array)

HEIGHT, WIDTH = 128, 4
_DTYPES = (E8M0, E4M3, BYTE)
_NAN_BYTE = 0xFF  # in E8M0 and in E4M3


def swizzle_scales(scale: ArrayLike) -> jax.Array:
    """A matrix of one-byte scales as flat 128x4 tiles, padded with zero bytes.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> interop.swizzle_scales(jnp.ones((130, 3), "uint8")).shape  # two tiles
        (1024,)
    """
    matrix = checks.typed_array("scale", scale, _DTYPES)
    checks.check_rank("scale", matrix.shape, "[rows, cols]")
    rows, cols = matrix.shape
    padded = jnp.pad(matrix.view(BYTE), ((0, -rows % HEIGHT), (0, -cols % WIDTH)))
    split = padded.reshape(len(padded) // HEIGHT, 4, 32, padded.shape[1] // WIDTH, WIDTH)
    return split.swapaxes(1, 3).ravel().view(matrix.dtype)


def unswizzle_scales(flat: ArrayLike, rows: int, cols: int) -> jax.Array:
    """The `[rows, cols]` matrix that `swizzle_scales` turned into `flat`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> flat = interop.swizzle_scales(jnp.array([[1, 2], [3, 4]], "uint8"))
        >>> interop.unswizzle_scales(flat, 2, 2).tolist()
        [[1, 2], [3, 4]]
    """
    tiled = checks.typed_array("flat", flat, _DTYPES)
    rows, cols = checks.as_integer("rows", rows), checks.as_integer("cols", cols)
    for name, extent in (("rows", rows), ("cols", cols)):
        if extent < 0:
            raise ValueError(f"{name} must not be negative, but was {extent}")
    if tiled.size != swizzled_size(rows, cols):
        raise ValueError(
            f"flat must have {swizzled_size(rows, cols)} entries, the 128x4 tiles of a {rows} x "
            f"{cols} matrix, but has {tiled.size}"
        )
    return unswizzle_stack(jnp.ravel(tiled), 1, rows, cols)[0]


def swizzled_size(rows: Extent, cols: Extent) -> Extent:
    """The number of entries in the tiles of a matrix."""
    return (rows + -rows % HEIGHT) * (cols + -cols % WIDTH)


def unswizzle_stack(flat: jax.Array, count: int, rows: int, cols: int) -> jax.Array:
    """`[count, rows, cols]`, from swizzled matrices that follow one another in `flat`."""
    down, across = ceil_div(rows, HEIGHT), ceil_div(cols, WIDTH)
    tiled = flat[: count * swizzled_size(rows, cols)].reshape(count, down, across, 32, 4, WIDTH)
    return tiled.swapaxes(2, 4).reshape(count, down * HEIGHT, across * WIDTH)[:, :rows, :cols]


def unswizzle_row_groups(flat: jax.Array, heights: jax.Array, rows: int, cols: int) -> jax.Array:
    """`[rows, cols]`, from one swizzled matrix for each group of `heights[g]` rows."""
    start, row, _ = _locate(heights, swizzled_size(heights, jnp.int32(cols)), rows)
    column = jnp.arange(cols, dtype=jnp.int32)[None]
    return _gather(flat, start[:, None] + _position(row[:, None], column, jnp.int32(cols)))


def unswizzle_column_groups(flat: jax.Array, widths: jax.Array, rows: int, cols: int) -> jax.Array:
    """`[rows, cols]`, from one swizzled matrix for each group of `widths[g]` columns."""
    start, column, width = _locate(widths, swizzled_size(jnp.int32(rows), widths), cols)
    row = jnp.arange(rows, dtype=jnp.int32)[:, None]
    return _gather(flat, start[None] + _position(row, column[None], width[None]))


def _locate(extents: jax.Array, flat_sizes: jax.Array, count: int) -> tuple[jax.Array, ...]:
    """For each row or column: its group's flat offset, its index in the group, and the extent."""
    ends, flat_ends = (jnp.cumsum(sizes, dtype=jnp.int32) for sizes in (extents, flat_sizes))
    facts = jnp.stack([flat_ends - flat_sizes, ends - extents, extents], axis=1)
    start, first, extent = tiles.spread(facts, jnp.stack([ends - extents, ends], axis=1), count).T
    return start, jnp.arange(count, dtype=jnp.int32) - first, extent


def _position(row: jax.Array, column: jax.Array, width: jax.Array) -> jax.Array:
    """The flat index of an entry in a swizzled matrix with `width` columns."""
    tile = row // HEIGHT * ceil_div(width, WIDTH) + column // WIDTH
    return tile * HEIGHT * WIDTH + row % 32 * 16 + row % HEIGHT // 32 * WIDTH + column % WIDTH


def _gather(flat: jax.Array, positions: jax.Array) -> jax.Array:
    """`flat[positions]`, with NaN past the end, since sizes on the device cannot raise."""
    return tiles.take_or_fill(flat.view(BYTE), positions, _NAN_BYTE).view(flat.dtype)
