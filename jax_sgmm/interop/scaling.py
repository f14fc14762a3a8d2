"""PyTorch's scale arguments: checking their shapes, and turning them into a `Quantized`."""

import dataclasses
import enum
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core import checks
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.formats import E4M3, E8M0, Block
from jax_sgmm.interop import swizzle
from jax_sgmm.interop.storage import HostOrDeviceArray, narrow_floats, real_scales
from jax_sgmm.interop.tiling import tile_quantized


class ScalingType(enum.IntEnum):
    """What one scale covers."""

    TensorWise = 0
    RowWise = 1
    BlockWise1x16 = 2
    BlockWise1x32 = 3
    BlockWise1x128 = 4
    BlockWise128x128 = 5


class SwizzleType(enum.IntEnum):
    """How block scales are laid out."""

    NO_SWIZZLE = 0
    SWIZZLE_32_4_4 = 1


# PyTorch's own enums and plain integers stand for the members above.
Choice = int | enum.Enum
Choices = Choice | Sequence[Choice]
# The size of each group, or None where both operands are stacks.
Sizes = HostOrDeviceArray | None

_BLOCKS: dict[ScalingType, Block] = {
    ScalingType.RowWise: (1, None),
    ScalingType.BlockWise1x16: (1, 16),
    ScalingType.BlockWise1x32: (1, 32),
    ScalingType.BlockWise1x128: (1, 128),
    ScalingType.BlockWise128x128: (128, 128),
}
_NARROW_DTYPES = {ScalingType.BlockWise1x16: E4M3, ScalingType.BlockWise1x32: E8M0}

_Member = TypeVar("_Member", ScalingType, SwizzleType)


class Side(NamedTuple):
    """One operand, seen with its contracted axis last."""

    name: str  # "a" or "b"
    shape: tuple[int, ...]  # [R, K] or [G, R, K]
    groups: int
    splits_k: bool  # otherwise the groups of a matrix split R


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scales:
    """The checked scales of one operand."""

    side: Side = dataclasses.field(metadata={"static": True})
    per_group: HostOrDeviceArray | None = None
    per_block: HostOrDeviceArray | None = None
    block: Block | None = dataclasses.field(default=None, metadata={"static": True})
    swizzled: bool = dataclasses.field(default=False, metadata={"static": True})


def check_scales(
    side: Side,
    scale: ArrayLike | Sequence[ArrayLike],
    recipe: Choices,
    swizzle_type: Choices | None,
    sizes: Sizes,
) -> Scales:
    """The scales of one operand, from single values or parallel lists."""
    name = f"scale_{side.name}"
    recipes = _members(f"scale_recipe_{side.name}", recipe, ScalingType)
    arrays: Sequence[object] = [scale]
    if isinstance(scale, list | tuple) and (len(recipes) > 1 or len(scale) == 1):
        holds_arrays = all(hasattr(part, "shape") for part in scale[:1])
        arrays = scale if holds_arrays else [scale]
    if len(arrays) != len(recipes):
        raise ValueError(
            f"{name} has {len(arrays)} scales, but scale_recipe_{side.name} has {len(recipes)} "
            "recipes; give one array for each"
        )
    if len(recipes) != 1 and recipes != [ScalingType.BlockWise1x16, ScalingType.TensorWise]:
        raise ValueError(
            f"scale_recipe_{side.name} must be one recipe or [BlockWise1x16, TensorWise], but was "
            f"{[member.name for member in recipes]}"
        )
    first, swizzled = recipes[0], _is_swizzled(side.name, swizzle_type, recipes)
    per_group = None
    if recipes[-1] is ScalingType.TensorWise:
        per_group = _check_tensorwise(name, arrays[-1], side)
    if first is ScalingType.TensorWise:
        return Scales(side, per_group)
    if first in _NARROW_DTYPES:
        array = narrow_floats(name, arrays[0], _NARROW_DTYPES[first])
    else:
        array = real_scales(name, arrays[0])
    check = _check_rowwise if first is ScalingType.RowWise else _check_blockwise
    (_check_swizzled if swizzled else check)(name, array.shape, side, _BLOCKS[first], sizes)
    return Scales(side, per_group, array, _BLOCKS[first], swizzled)


def _members(name: str, value: Choices, kind: type[_Member]) -> list[_Member]:
    """Members of `kind`, from its own, PyTorch's or plain integers."""
    values: Sequence[object] = value if isinstance(value, list | tuple) else [value]
    numbers = [cast(int, getattr(one, "value", one)) for one in values]
    choices = checks.one_of([f"{kind.__name__}.{member.name}" for member in kind])
    try:
        return [kind(operator.index(number)) for number in numbers]
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be {choices}, but was {value!r}") from None


def _is_swizzled(side_name: str, swizzle_type: Choices | None, recipes: list[ScalingType]) -> bool:
    name = f"swizzle_{side_name}"
    types = [] if swizzle_type is None else _members(name, swizzle_type, SwizzleType)
    if len(types) > len(recipes):
        raise ValueError(f"{name} has {len(types)} entries, but may have one for each recipe")
    swizzled = types[:1] == [SwizzleType.SWIZZLE_32_4_4]
    if swizzled and recipes[0] not in _NARROW_DTYPES:
        raise ValueError(
            f"{name} is SWIZZLE_32_4_4, which goes with BlockWise1x16 and BlockWise1x32 but not "
            f"{recipes[0].name}; leave it out"
        )
    return swizzled


def _check_tensorwise(name: str, value: object, side: Side) -> HostOrDeviceArray:
    array = real_scales(name, value)
    if array.size not in (1, side.groups):
        raise ValueError(
            f"{name} must have 1 or {side.groups} TensorWise values, one for each group, but has "
            f"shape {array.shape}"
        )
    return array


def _check_rowwise(
    name: str, shape: tuple[int, ...], side: Side, block: Block, sizes: Sizes
) -> None:
    def without_ones(extents: tuple[int, ...]) -> list[int]:
        return [extent for extent in extents if extent != 1]

    layouts = [side.shape[:-1]]
    if side.splits_k:
        layouts = [(side.groups * side.shape[0],), (side.groups, side.shape[0])]
    if without_ones(shape) not in map(without_ones, layouts):
        checks.check_shape(name, shape, layouts[0], "for RowWise")


def _block_counts(side: Side, block: Block) -> tuple[int, int]:
    """The blocks down and across one matrix, if none restarts."""
    return ceil_div(side.shape[-2], block[0]), _blocks_along(side.shape[-1], block)


def _blocks_along(length: swizzle.Extent, block: Block) -> swizzle.Extent:
    assert block[1] is not None
    return ceil_div(length, block[1])


def _check_blockwise(
    name: str, shape: tuple[int, ...], side: Side, block: Block, sizes: Sizes
) -> None:
    rows, columns = _block_counts(side, block)
    why = f"for blocks of {block[0]}x{block[1]}, with the blocks along K last"
    if not side.splits_k:
        checks.check_shape(name, shape, (*side.shape[:-2], rows, columns), why)
        return
    needed = _blocks_along(sizes, block).sum() if isinstance(sizes, np.ndarray) else 0
    if len(shape) != 2 or shape[0] != rows or shape[1] < needed:
        raise ValueError(
            f"{name} must have {rows} rows and {needed or 'enough'} columns or more {why} and "
            f"restarting at each group, but has shape {shape}"
        )


def _check_swizzled(
    name: str, shape: tuple[int, ...], side: Side, block: Block, sizes: Sizes
) -> None:
    (rows, columns), size = _block_counts(side, block), math.prod(shape)
    if size > checks.MAX_DIMENSION:
        raise ValueError(
            f"{name} has {size} entries, but swizzled scales may have at most "
            f"{checks.MAX_DIMENSION}; split the call"
        )
    if len(side.shape) == 3:
        needed = side.groups * swizzle.swizzled_size(rows, columns)
    elif not isinstance(sizes, np.ndarray):  # Sizes on the device cannot be checked by value.
        return
    elif side.splits_k:
        needed = swizzle.swizzled_size(
            np.asarray(rows), _blocks_along(sizes.astype(np.int64), block)
        ).sum()
    else:
        needed = swizzle.swizzled_size(sizes.astype(np.int64), np.asarray(columns)).sum()
    if size < needed:
        raise ValueError(
            f"{name} must have at least {needed} entries, with each group padded to 128x4 tiles, "
            f"but has shape {shape}"
        )


def to_quantized(data: jax.Array, scales: Scales, sizes: jax.Array | None) -> Quantized:
    """`data`, whose contracted axis is last, with its scales."""
    side, block, per_group = scales.side, scales.block, scales.per_group
    if per_group is not None:
        per_group = jnp.broadcast_to(per_group.ravel(), (side.groups,))
    if side.splits_k:
        assert sizes is not None
        return tile_quantized(data, sizes, _split_scales(scales, sizes), block, per_group)
    own_sizes = sizes if data.ndim == 2 and per_group is not None else None
    scale = _whole_scales(scales, sizes)
    return Quantized(data, scale, block=block, group_scale=per_group, group_sizes=own_sizes)


def _whole_scales(scales: Scales, sizes: jax.Array | None) -> jax.Array | None:
    """The scales of an operand whose contracted axis is whole, in `Quantized`'s shape."""
    if scales.block is None or scales.per_block is None:
        return None
    side, block, scale = scales.side, scales.block, jnp.asarray(scales.per_block)
    if block[1] is None:
        return scale.reshape(*side.shape[:-1], 1)
    if not scales.swizzled:
        return scale
    if len(side.shape) == 3:
        return swizzle.unswizzle_stack(scale.ravel(), side.groups, *_block_counts(side, block))
    assert sizes is not None
    return swizzle.unswizzle_row_groups(scale.ravel(), sizes, *_block_counts(side, block))


def _split_scales(scales: Scales, sizes: jax.Array) -> jax.Array | None:
    """The scales of an operand whose contracted axis is split, as `tile_quantized` takes them."""
    if scales.block is None or scales.per_block is None:
        return None
    side, block, scale = scales.side, scales.block, jnp.asarray(scales.per_block)
    if block[1] is None:
        return scale.reshape(side.groups, side.shape[0])
    rows, columns = _block_counts(side, block)
    most = columns + side.groups
    if scales.swizzled:
        widths = _blocks_along(sizes, block)
        return swizzle.unswizzle_column_groups(scale.ravel(), widths, rows, most)
    # Sizes on the device cannot raise, so columns that are missing read as NaN.
    missing = jnp.full((rows, max(most - scale.shape[1], 0)), np.nan, scale.dtype)
    return jnp.concatenate([scale, missing], axis=1)
