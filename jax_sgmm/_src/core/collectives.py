"""Collectives for use inside `shard_map`, with `check_vma` on or off.

Partial results travel in their own dtype and are added in float32, which XLA's all-reduce and
reduce-scatter cannot do.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.meshes import Axes


def is_bound(axis: str) -> bool:
    """Whether an enclosing `shard_map`, `pmap` or `vmap` binds the axis."""
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def device_count(axes: Axes) -> int:
    """How many devices `axes` span."""
    return math.prod(map(lax.axis_size, axes))


def first_index(axes: Axes, count: int) -> jax.Array | int:
    """Where this device's `count` items start, among those that `axes` split."""
    return lax.axis_index(axes) * count if axes else 0


def varying_axes(array: jax.Array) -> frozenset[str]:
    """The axes over which the type of `array` lets devices differ."""
    return jax.typeof(array).mat.varying


def invariant_axes(axes: Axes, like: jax.Array) -> Axes:
    """Those of `axes` over which `like` is known not to vary. Empty without `check_vma`."""
    tracked = [axis for axis in axes if axis in varying_axes(lax.axis_index(axis))]
    return tuple(axis for axis in tracked if axis not in varying_axes(like))


def _move(collective: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    """Run a collective that only moves data. FP8 travels as integers, which no backend widens."""
    # A reduce-scatter, the transpose of an all-gather, does not lower beside Explicit axes.
    same_split = NamedSharding(meshes.mesh_of(array), meshes.spec_of(array))
    collective = meshes.left_to_partitioner(collective, same_split)
    if not jnp.issubdtype(array.dtype, jnp.floating) or jnp.finfo(array.dtype).bits != 8:
        return collective(array)
    return lax.bitcast_convert_type(collective(array.view(jnp.uint8)), array.dtype)


def all_gather(array: jax.Array, axes: Axes, axis: int = 0, *, like: jax.Array) -> jax.Array:
    """`array` whole along `axis`. It varies over one of `axes` only if `like` does."""
    invariant = invariant_axes(axes, like)
    for is_invariant, run in itertools.groupby(reversed(axes), invariant.__contains__):
        names, to = tuple(run)[::-1], "invarying" if is_invariant else "varying"
        gather = functools.partial(lax.all_gather, axis_name=names, axis=axis, tiled=True, to=to)
        array = _move(gather, array)
    return array


def all_to_all(rows: jax.Array, axes: Axes) -> jax.Array:
    """Send the d-th equal part of `rows` to device d, and join what arrives in the same order."""
    if not axes:
        return rows
    return _move(lambda array: lax.all_to_all(array, axes, 0, 0, tiled=True), rows)


def sum_scatter(rows: jax.Array, axes: Axes) -> jax.Array:
    """This device's part of the sum of `rows`."""
    if not axes:
        return rows
    count = device_count(axes)
    parts = all_to_all(rows, axes).reshape(count, len(rows) // count, *rows.shape[1:])
    return upcast(parts).sum(axis=0).astype(rows.dtype)


def _all_reduce(axes: Axes, array: jax.Array) -> jax.Array:
    if array.dtype.itemsize >= 4:
        return lax.psum(array, axes)
    padded = jnp.pad(array.ravel(), (0, -array.size % device_count(axes)))
    whole = all_gather(sum_scatter(padded, axes), axes, like=jnp.zeros(()))
    return whole[: array.size].reshape(array.shape)


def _vary(axes: Axes, array: jax.Array) -> jax.Array:
    return lax.pcast(array, axes, to="varying")


def _with_transpose(function: Callable, transpose: Callable) -> Callable:
    linear = jax.custom_vjp(function, nondiff_argnums=(0,))
    linear.defvjp(
        lambda axes, x: (function(axes, x), None), lambda axes, _, dy: (transpose(axes, dy),)
    )
    return linear


_spread = _with_transpose(_vary, _all_reduce)
_add_up = _with_transpose(_all_reduce, _vary)
# Without `check_vma`, each device holds only a part of a replicated result's gradient.
_add_up_unchecked = _with_transpose(_all_reduce, _all_reduce)


def spread(array: jax.Array, axes: Axes) -> jax.Array:
    """A replicated `array`, for uses that differ over `axes`. Its gradient is their `add_up`."""
    axes = invariant_axes(axes, array)
    return _spread(axes, array) if axes else array


def add_up(array: jax.Array, axes: Axes) -> jax.Array:
    """The sum of `array` over `axes`, on every device."""
    if not axes:
        return array
    if not invariant_axes(axes, jnp.zeros(())):
        return _add_up_unchecked(axes, array)
    return _add_up(axes, spread(array, axes))
