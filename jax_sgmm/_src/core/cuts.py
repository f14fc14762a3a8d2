"""Noticing that the leaves of a `Quantized` were cut or joined where its scales do not allow it.

Most such cuts leave shapes that disagree. An even split of an axis whose last block is partial does
not: 448 columns and their 4 scales become 224 columns and 2 scales, as an uncut array has them. So
the pytree's static part carries the extent that the blocks were laid out for.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

import jax

from jax_sgmm._src.core import checks, tiles
from jax_sgmm._src.core.formats import Block, scale_shape
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.tiles import TILE

Static = TypeVar("Static", bound=Hashable)

_REMEDY = (
    "Cut data and scales together at multiples of the block, split only the experts, or let jit "
    "shard it in place of shard_map; or cut its .dequantize() and quantize each piece."
)


class Extent(NamedTuple):
    """The sizes of a `Quantized` that a cut can change."""

    data: tuple[int, ...]  # the last two dimensions
    scale: tuple[int, ...] | None  # the last two dimensions
    groups: int | None  # how many groups of rows there are, if each has a scale of its own


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tracked(Generic[Static]):
    """The static part of a `Quantized`, with the extent that its scales were made for.

    It compares equal to `structure`, so that trees of specs or of other sizes still match. After a
    bad cut it is `displaced` and differs from those of uncut arrays, so that `jit` traces again
    and the cut is refused.
    """

    structure: Static
    origin: Extent
    displaced: bool

    def __hash__(self) -> int:
        return hash(self.structure)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tracked):
            return bool(self.structure == other)
        if self.displaced or other.displaced:
            return vars(self) == vars(other)
        return bool(self.structure == other.structure)

    def __repr__(self) -> str:
        return repr(self.structure) + (f" cut from {self.origin.data}" if self.displaced else "")


@functools.lru_cache(maxsize=1024)
def track(structure: Static, origin: Extent, displaced: bool) -> Tracked[Static]:
    """A shared `Tracked`, which the cache of `jit` finds by identity and not by `__eq__`."""
    return Tracked(structure, origin, displaced)


def _last_dimensions(leaf: object, count: int) -> tuple[int, ...] | None:
    shape = getattr(leaf, "shape", None)
    if not isinstance(shape, tuple) or len(shape) < count:
        return None
    return shape[-count:] if all(isinstance(size, int) for size in shape[-count:]) else None


def extent_of(parts: Parts, row_sizes: jax.Array | None) -> Extent | None:
    """The extent of these leaves, or None for placeholders such as specs."""
    data = _last_dimensions(parts.data, 2)
    if data is None:
        return None
    group_scales, groups = _last_dimensions(parts.group_scale, 1), None
    if group_scales and group_scales == _last_dimensions(row_sizes, 1) and group_scales[0] > 1:
        groups = group_scales[0]
    return Extent(data, _last_dimensions(parts.scale, 2), groups)


def can_hide_a_cut(extent: Extent, block: Block | None) -> bool:
    """Whether an even split or join could be wrong and yet leave shapes that agree."""
    partial = any(size % (unit or 1) for size, unit in zip(extent.data, block or (), strict=False))
    return partial or extent.groups is not None


def _in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _axis_off_the_blocks(origin: Extent, now: Extent, block: Block | None) -> int | None:
    """The axis, -2 or -1, that was evenly split or joined inside a block."""
    if block is None or origin.scale is None or now.scale is None:
        return None
    for axis in (-2, -1):
        unit = block[axis]
        # A split and a join are the same relation between a short axis and a long one.
        (short, short_scales), (long, long_scales) = sorted(
            [(origin.data[axis], origin.scale[axis]), (now.data[axis], now.scale[axis])]
        )
        if not (unit and short % unit and long % unit and 0 < short_scales < long_scales):
            continue
        if long % short or long_scales % short_scales:
            continue
        pieces, scale_pieces = long // short, long_scales // short_scales
        # Outside `shard_map`, a finer cut of the data may just be a slice of its last blocks.
        if pieces == scale_pieces or (pieces % scale_pieces == 0 and _in_shard_map()):
            return axis
    return None


def _rows_left_their_groups(origin: Extent, now: Extent) -> bool:
    """Whether `shard_map` split the rows, but left the sizes and scales of their groups whole."""
    rows, before = now.data[0], origin.data[0]
    same_groups = now.groups is not None and now.groups == origin.groups
    return same_groups and 0 < rows < before and before % rows == 0 and _in_shard_map()


def is_displaced(origin: Extent, now: Extent, block: Block | None) -> bool:
    """Whether going from `origin` to `now` left some scales with the wrong elements."""
    if origin == now:
        return False
    return (
        (block is not None and now.scale != scale_shape(now.data, block))
        or _axis_off_the_blocks(origin, now, block) is not None
        or _rows_left_their_groups(origin, now)
    )


def check_origin(name: str, origin: Extent, now: Extent, block: Block | None) -> None:
    """Refuse leaves that are displaced although their shapes agree."""
    axis = _axis_off_the_blocks(origin, now, block)
    if axis is not None:
        raise ValueError(
            f"{name} was quantized with block={block} and {origin.data[axis]} elements on axis "
            f"{axis} of its data, but now has {now.data[axis]}: it was split or joined inside a "
            f"block, so its scales belong to other elements. {_REMEDY}"
        )
    raise ValueError(
        f"{name} (block={block}) has {now.data[0]} of its {origin.data[0]} rows, but its "
        "group_sizes and group_scale describe all of them. Quantize inside shard_map, rebuild it "
        "there with Quantized(..., group_sizes=the shard's sizes), or let jit shard it."
    )


def check_shapes(
    name: str,
    parts: Parts,
    sizes: jax.Array | None,
    value: jax.Array | None,
    block: Block | None,
    ragged_length: int | None,
) -> None:
    """Require leaves whose shapes go together. With `ragged_length` they are tiled."""
    shape = parts.data.shape

    def require(leaf_name: str, leaf: jax.Array | None, *allowed: tuple[int, ...]) -> None:
        if leaf is not None and leaf.shape not in allowed:
            raise ValueError(
                f"the leaves of {name} were cut differently: with block={block} and data of shape "
                f"{shape}, its {leaf_name} must have shape {checks.one_of(allowed)}, but has "
                f"{leaf.shape}. {_REMEDY}"
            )

    groups = [] if sizes is None else [sizes.shape]
    scales = [] if block is None else [scale_shape(shape, block)]
    if ragged_length is not None:
        assert sizes is not None
        count = sizes.shape[0]
        require("data", parts.data, (tiles.tile_count(ragged_length, count), shape[1], TILE))
        if block is not None and block[1] is None:
            scales = [(count, *scales[0][1:])]
    elif len(shape) == 3:
        groups = [shape[:1], shape[:2]]
    else:
        # A matrix that `vmap` took from a stack may have a group scale for each row.
        groups = [(), (1,), *(groups or [shape[:1]])]
    require("scale", parts.scale, *scales)
    require("group_scale", parts.group_scale, *groups)
    require("value", value, shape if ragged_length is None else (shape[1], ragged_length))
