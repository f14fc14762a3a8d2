"""The checks of the arrays and the block that make up a `Quantized`."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_sgmm._src.core import checks, groups
from jax_sgmm._src.core.formats import ELEMENTS, F32, NARROW_SCALES, Block, scale_shape
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.operands import Parts

SCALES = (*checks.FLOATS, *NARROW_SCALES)


def check_block(block: object) -> Block | None:
    """`block` as a tuple of Python integers."""
    if block is None:
        return None
    usage = f"block must be a pair (r, k) of positive integers, where k may be None, not {block!r}"
    if not isinstance(block, tuple | list | np.ndarray):
        raise TypeError(usage)
    if len(block) != 2:
        raise ValueError(usage)
    extents = block[:1] if block[1] is None else block
    if not all(isinstance(extent, numbers.Integral) for extent in extents):
        raise TypeError(usage)
    if min(extents) < 1:
        raise ValueError(usage)
    return int(block[0]), None if block[1] is None else int(block[1])


def check_sizes(group_sizes: Integers | None, shape: tuple[int, ...]) -> jax.Array | None:
    """`group_sizes` as an array, for data of `shape`."""
    if group_sizes is None:
        return None
    if len(shape) == 3:
        raise ValueError(
            f"group_sizes splits the rows of a matrix, but data is a stack of shape {shape}, whose "
            "members are its groups; leave group_sizes out"
        )
    return jnp.asarray(groups.check_sizes(group_sizes, shape[0]))


def check_scale(
    scale: ArrayLike | None, block: Block | None, shape: tuple[int, ...]
) -> jax.Array | None:
    """`scale` as an array with one entry for each block of data of `shape`."""
    if scale is None and block is None:
        return None
    if scale is None:
        raise ValueError(f"block={block} was given without scale; pass both or neither")
    if block is None:
        raise ValueError(
            "scale needs block=(r, k), the extent of one of its entries; pass a scale for whole "
            "matrices as group_scale"
        )
    array, expected = checks.scale_array("scale", scale, SCALES), scale_shape(shape, block)
    checks.check_shape("scale", array.shape, expected, f"for data {shape} and block={block}")
    return jnp.asarray(array)


def check_group_scale(
    group_scale: ArrayLike | None, sizes: jax.Array | None, shape: tuple[int, ...]
) -> jax.Array | None:
    """`group_scale` in float32. A stack's scalar is repeated for each of its matrices."""
    if group_scale is None:
        return None
    array = checks.scale_array("group_scale", group_scale, SCALES).astype(F32)
    if len(shape) == 3:
        allowed = [(), shape[:1], shape[:2]]
    else:
        allowed = [()] if sizes is None else [(), sizes.shape]
    if array.shape not in allowed:
        hint = "; one scale for each group needs group_sizes" if len(allowed) == 1 else ""
        raise ValueError(
            f"group_scale must have shape {checks.one_of(allowed)} for data {shape}, but has "
            f"{array.shape}{hint}"
        )
    if len(shape) == 3 and array.ndim == 0:
        return jnp.broadcast_to(array, shape[:1])
    return jnp.asarray(array)


def check_dtypes(name: str, parts: Parts, sizes: jax.Array | None, value: jax.Array | None) -> None:
    """Refuse leaves that were cast after the constructor checked them, as by `jax.tree.map`."""

    def refusal(leaf_name: str, leaf: jax.Array, expected: str) -> TypeError:
        return TypeError(
            f"the {leaf_name} of {name} must have dtype {expected}, but has {leaf.dtype}. Leave a "
            "Quantized out when you cast a pytree, with is_leaf=lambda x: isinstance(x, "
            "Quantized), or call its .dequantize(dtype)."
        )

    for leaf_name, leaf, allowed in (
        ("data", parts.data, tuple(ELEMENTS)),
        ("scale", parts.scale, SCALES),
        ("group_scale", parts.group_scale, (F32,)),
        ("unquantized value", value, checks.FLOATS_AND_DOUBLE),
    ):
        if leaf is not None and jax.dtypes.canonicalize_dtype(leaf.dtype) not in allowed:
            raise refusal(leaf_name, leaf, checks.one_of(allowed))
    if sizes is not None and not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise refusal("group_sizes", sizes, "int32 or another integer type")
