"""The operand of a GEMM, and how a quantizer's result becomes one."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.formats import BF16, ELEMENTS, F32, Block, Format
from jax_sgmm._src.core.meshes import Axes

Item = TypeVar("Item")


class Layout(enum.Enum):
    """Where an operand keeps K, its contracted axis. A weight's K is that of the forward GEMM."""

    K_MAJOR = enum.auto()  # [..., R, K]
    MN_MAJOR = enum.auto()  # [..., K, R]; if quantized, a weight's copy for dgrad
    TILED = enum.auto()  # [tiles, R, TILE]
    SWIZZLED = enum.auto()  # K-major, with the scales and tiles of `swizzle.py`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """One side of a GEMM, with value `data * scale * group_scale`.

    `scale` is `[..., ceil(R/r), ceil(K/k)]` for `block=(r, k)`; a tiled operand has no `k=None`.
    `group_scale` is float32 `[G or 1, R or 1]`. A plain array has no `scale` and no `format`.
    """

    data: jax.Array
    scale: jax.Array | None = None
    group_scale: jax.Array | None = None
    format: Format | None = dataclasses.field(default=None, metadata={"static": True})
    layout: Layout = dataclasses.field(default=Layout.K_MAJOR, metadata={"static": True})

    @property
    def block(self) -> Block | None:
        """The extent in `data` of one entry of `scale`."""
        return None if self.format is None else self.format.block

    @property
    def is_plain(self) -> bool:
        """Whether `data` is an ordinary array."""
        return self.format is None


class Parts(NamedTuple):
    """A quantized result, contracted axis last. `group_scale` is float32 `[G]`.

    Along a ragged axis `data` and `scale` are tiled, but a `k=None` scale is `[G, C, 1]`.
    """

    data: jax.Array
    scale: jax.Array | None
    group_scale: jax.Array | None


def type_of(
    fmt: Format | None, shape: tuple[int, ...], dtype: np.dtype, layout: Layout = Layout.K_MAJOR
) -> Operand:
    """The operand that `fmt` makes of an array of `dtype`, with types in place of its arrays."""
    array_type: Callable[..., Any] = jax.ShapeDtypeStruct
    if fmt is None:
        return Operand(array_type(shape, dtype), layout=layout)
    scale = fmt.block and array_type(fmt.scale_shape(shape), fmt.scale_dtype)
    return Operand(array_type(shape, fmt.element), scale, None, fmt, layout)


def weight_layout(transposed: bool) -> Layout:
    """The layout of plain weights `[G, K, N]`, or if `transposed`, `[G, N, K]`."""
    return Layout.K_MAJOR if transposed else Layout.MN_MAJOR


def swap_if(transposed: bool, first: Item, second: Item) -> tuple[Item, Item]:
    """A pair for K and N in the order of a weight's axes, or the other way round."""
    return (second, first) if transposed else (first, second)


def swap_axes_if(transposed: bool, stack: Sequence[Item]) -> tuple[Item, Item, Item]:
    """`swap_if` for the last two of G, K and N."""
    groups, first, second = stack
    return groups, *swap_if(transposed, first, second)


def exact_dtype(operand: Operand) -> np.dtype:
    """Bfloat16 if that holds a quantized operand's value exactly, and otherwise float32."""
    assert operand.format is not None
    return BF16 if operand.format.fits_bfloat16 and operand.group_scale is None else F32


def cuts_blocks(fmt: Format, shard: tuple[int, int], split: tuple[Axes, Axes]) -> bool:
    """Whether a shard ends inside a block, where `split` has the axes that cut rows and columns."""
    units = fmt.block or (None, None)
    return any(
        a and unit and size % unit for a, unit, size in zip(split, units, shard, strict=True)
    )


def from_stack(parts: Parts, fmt: Format, layout: Layout = Layout.K_MAJOR) -> Operand:
    """The operand for a quantized stack, whose `group_scale` may be `[G]` or `[G, R]`."""
    group_scale = parts.group_scale
    group_scale = (
        group_scale[:, None] if group_scale is not None and group_scale.ndim == 1 else group_scale
    )
    return Operand(parts.data, parts.scale, group_scale, fmt, layout)


def from_rows(parts: Parts, fmt: Format, bounds: jax.Array | None) -> Operand:
    """The operand for a matrix with a scalar `group_scale`, or one for each group in `bounds`.

    Without `bounds` there may be one for each row, as in a matrix that `vmap` took from a stack.
    """
    group_scale = parts.group_scale
    if group_scale is not None and (group_scale.size == 1 or bounds is None):
        group_scale = group_scale.reshape(1, group_scale.size)
    elif group_scale is not None and bounds is not None:
        group_scale = per_row(group_scale, bounds, len(parts.data))[None]
    return Operand(parts.data, parts.scale, group_scale, fmt)


def per_row(per_group: jax.Array, bounds: jax.Array, rows: int) -> jax.Array:
    """Each row's entry of `per_group`, and 0 for dead rows."""
    if len(bounds) == 0:
        return jnp.zeros(rows, per_group.dtype)
    return tiles.spread(per_group, bounds, rows)


def from_tiles(parts: Parts, fmt: Format) -> Operand:
    """The tiled operand for a matrix that was quantized along its ragged axis."""
    if not fmt.scale_spans_k:
        return from_stack(parts, fmt, Layout.TILED)
    assert parts.scale is not None
    return Operand(
        parts.data, None, parts.scale.squeeze(2).astype(F32), fmt.without_scales(), Layout.TILED
    )


def movable(data: jax.Array) -> jax.Array:
    """Upcast packed elements to a byte each, so that they can be transposed and gathered."""
    return data.astype(ELEMENTS[data.dtype].unpacked)
