"""Group sizes: checking them on the host, and turning them into bounds on the device."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_sgmm._src.core import checks, meshes

Integers = ArrayLike | Sequence[ArrayLike]  # as a user may give them

# Up to here a masked sum over all pairs of groups is one small kernel; a scan is several.
_PAIRWISE_GROUPS = 512


def _within_int64(number: Any) -> Any:
    """Clamp an integer to int64, since NumPy would turn a larger one into a float or object."""
    return number if isinstance(number, bool) else min(max(int(number), -(2**63)), 2**63 - 1)


def integers(name: str, value: object) -> Any:
    """An integer array. Host data keeps its width, so that no value wraps before it is checked."""
    value = checks.unwrap(value)
    if all(isinstance(leaf, numbers.Integral) for leaf in jax.tree.leaves(value)):
        value = jax.tree.map(_within_int64, value)
    array = checks.as_array(name, value)
    if isinstance(array, jax.Array):
        array = meshes.untagged(array)
    else:
        array = np.asarray(value, np.int32 if array.size == 0 else None)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{name} must hold integers, but has dtype {array.dtype}; convert it with .astype(int)"
        )
    return array


def clip_to_int32(values: Any, low: int, high: int) -> Any:
    """Integers of any width, clipped before they are narrowed."""
    if isinstance(values, np.ndarray | np.generic):
        return np.clip(values.astype(np.float64), low, high).astype(np.int32)
    if values.dtype.itemsize < 4:
        values = values.astype(jnp.int32)
    return jnp.clip(values, max(low, jnp.iinfo(values.dtype).min), high).astype(jnp.int32)


def check_sizes(group_sizes: Integers, rows: int) -> Any:
    """`group_sizes` as an array. Only sizes on the host can be checked by value."""
    sizes = integers("group_sizes", group_sizes)
    if sizes.ndim != 1:
        raise ValueError(f"group_sizes must be [G], but has shape {sizes.shape}")
    checks.check_group_count("group_sizes", len(sizes))
    if isinstance(sizes, jax.Array):
        return sizes
    if (sizes < 0).any():
        raise ValueError(f"group_sizes must not be negative, but holds {sizes.min()}")
    if (total := sum(sizes.tolist())) > rows:
        raise ValueError(
            f"group_sizes add up to {total}, but may add up to at most {rows}, the length of the "
            "axis that they split; pass each group's size, not its end"
        )
    return sizes.astype(np.int32)


def check_offset(
    group_offset: Integers | None, sizes: jax.Array | np.ndarray, name: str, count: int
) -> Any:
    """`group_offset` as an array or None, for `count` matrices in the stack called `name`."""
    if group_offset is None:
        if len(sizes) != count:
            raise ValueError(
                f"group_sizes has {len(sizes)} groups, but {name} has {count}; make them equal, or "
                f"pass group_offset to say which groups {name} serves"
            )
        return None
    offset = integers("group_offset", group_offset)
    if offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must be a scalar or have shape (1,), not {offset.shape}")
    return offset if isinstance(offset, jax.Array) else clip_to_int32(offset, -count, len(sizes))


def bounds_of(
    sizes: jax.Array, rows: int, offset: jax.Array | None = None, count: int | None = None
) -> jax.Array:
    """Int32 `[count, 2]`: where groups `offset` onwards start and end among `rows` rows."""
    sizes, total = meshes.replicate(jnp.asarray(sizes)), len(sizes)
    count = total if count is None else count
    sizes = clip_to_int32(sizes, 0, rows)
    # An edge is the sum of the sizes of this many groups.
    before = sum(lax.broadcasted_iota(jnp.int32, (count, 2), axis) for axis in (0, 1))
    if offset is not None:
        before += clip_to_int32(meshes.replicate(offset).reshape(()), -count, total)

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        """A sum that saturates at `rows`, and so never overflows."""
        return a + jnp.minimum(b, rows - a)

    if total <= _PAIRWISE_GROUPS:
        counted = lax.broadcasted_iota(jnp.int32, (1, 1, total), 2) < jnp.expand_dims(before, -1)
        return _sum_up_to(jnp.where(counted, sizes[None, None], 0), rows)
    return meshes.take(
        jnp.pad(lax.associative_scan(add, sizes), (1, 0)), jnp.clip(before, 0, total)
    )


def _sum_up_to(terms: jax.Array, limit: int) -> jax.Array:
    """The sum over the last axis of terms from 0 to `limit`, stopping at `limit`.

    It uses plain sums, since XLA cannot partition a reduction with a reducer of our own.
    """
    if terms.shape[-1] * limit < 2**31:
        return jnp.minimum(terms.sum(-1, dtype=jnp.int32), limit)
    high, low = (half.sum(-1, dtype=jnp.int32) for half in (terms >> 16, terms & 0xFFFF))
    high += low >> 16
    return jnp.where(high < 2**15, jnp.minimum(high << 16 | low & 0xFFFF, limit), limit)


def one_group(rows: int) -> jax.Array:
    """The bounds of a single group that has all the rows."""
    return lax.broadcasted_iota(jnp.int32, (1, 2), 1) * rows
