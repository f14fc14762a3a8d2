"""Reading and matching the shardings that JAX keeps in the types of arrays."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")
Axes = tuple[str, ...]


def mesh_of_types(types: Iterable[jax.core.ShapedArray]) -> AbstractMesh:
    """The mesh of the context, or else the one that some type is sharded on; it may be empty."""
    context = jax.sharding.get_abstract_mesh()
    candidates = (context, *(array.sharding.mesh for array in types))
    return next((mesh for mesh in candidates if not mesh.empty), context)


def mesh_of(tree: object) -> AbstractMesh:
    """`mesh_of_types` for a pytree of arrays."""
    return mesh_of_types(map(jax.typeof, jax.tree.leaves(tree)))


def spec_of(array: jax.Array) -> PartitionSpec:
    """How `array` is split over Explicit axes, with one entry for each dimension."""
    return PartitionSpec(*jax.typeof(array).sharding.spec.partitions)


def keep_reduced(spec: PartitionSpec, array: jax.Array) -> PartitionSpec:
    """`spec` with the `reduced` tags of `array`, on those axes that `spec` does not split over."""
    split = {axis for entry in spec for axis in axes_of(entry)}
    return PartitionSpec(*spec, reduced=jax.typeof(array).sharding.spec.reduced - split)


def gradient_type(primal: jax.core.ShapedArray) -> jax.core.ShapedArray:
    """The type of the gradient for the type `primal`: `unreduced` where that is `reduced`.

    It leaves a gradient's type as it is, since JAX's versions give a transpose rule either one.
    """
    spec = primal.sharding.spec
    swapped = PartitionSpec(*spec.partitions, unreduced=spec.reduced | spec.unreduced)
    return primal.update(sharding=primal.sharding.update(spec=swapped))


def untagged(tree: Tree) -> Tree:
    """The arrays without `reduced` or `unreduced` tags, which most of JAX's operations refuse."""

    def untag(array: jax.Array) -> jax.Array:
        spec = jax.typeof(array).sharding.spec
        tagged = spec.reduced or spec.unreduced
        return reshard(array, mesh_of(array), spec_of(array)) if tagged else array

    return jax.tree.map(untag, tree)


def axes_of(entry: Any) -> Axes:
    """One entry of a spec as a tuple of mesh axes."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def shard_count(mesh: Mesh | AbstractMesh, axes: Iterable[str]) -> int:
    """Into how many pieces `axes` cut a dimension."""
    return math.prod(mesh.shape[axis] for axis in axes)


def may_be_split(tree: object) -> bool:
    """Whether an Explicit axis splits one of the arrays, or an Auto axis might."""
    mesh, specs = mesh_of(tree), map(spec_of, jax.tree.leaves(tree))
    explicit = {axis for spec in specs for entry in spec for axis in axes_of(entry)}
    return shard_count(mesh, (*mesh.auto_axes, *explicit)) > 1


def is_partitioned(tree: object) -> bool:
    """Whether the arrays lie outside `shard_map` on a mesh of several devices, or carry tags."""
    mesh, specs = mesh_of(tree), [jax.typeof(leaf).sharding.spec for leaf in jax.tree.leaves(tree)]
    tagged = any(spec.reduced or spec.unreduced for spec in specs)
    return tagged or shard_count(mesh, (*mesh.auto_axes, *mesh.explicit_axes)) > 1


def sharding_hint(array: jax.Array | None) -> jax.Array | None:
    """`array` as a model for its gradient's sharding, or None if no Auto axis needs one.

    Types do not show how Auto axes split an array, so wgrad takes the array as an unread operand.
    """
    mesh = mesh_of(array)
    return lax.stop_gradient(array) if shard_count(mesh, mesh.auto_axes) > 1 else None


def reshard(array: jax.Array, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> jax.Array:
    """`array` with `spec` on the Explicit axes of `mesh`, if it has any."""
    if not mesh.explicit_axes:
        return array
    entries = [tuple(a for a in axes_of(e) if a in mesh.explicit_axes) for e in spec.partitions]
    spec = spec.update(partitions=[axes or None for axes in entries])
    current = jax.typeof(array).sharding
    if current.mesh == mesh.abstract_mesh and current.spec == spec:
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, spec))


def replicate(array: jax.Array) -> jax.Array:
    """`array` whole on every device along Explicit axes."""
    return reshard(array, mesh_of(array), PartitionSpec(*[None] * array.ndim))


def whole_over(axes: Axes, array: jax.Array) -> jax.Array:
    """`array`, gathered along these Explicit axes."""
    entries = [tuple(a for a in axes_of(entry) if a not in axes) for entry in spec_of(array)]
    is_split = entries != list(map(axes_of, spec_of(array)))
    return reshard(array, mesh_of(array), PartitionSpec(*entries)) if is_split else array


def shard_like(array: jax.Array, like: jax.core.ShapedArray) -> jax.Array:
    """`array` with the sharding of the type `like`."""
    return reshard(array, mesh_of_types([like, jax.typeof(array)]), like.sharding.spec)


def shard_rows_like(y: jax.Array, x: jax.Array) -> jax.Array:
    """`y` with its leading dimensions split as those of `x` are, and whole rows."""
    return reshard(y, mesh_of((x, y)), PartitionSpec(*spec_of(x)[:-1], None))


def left_to_partitioner(function: Callable, result: NamedSharding) -> Callable:
    """`function` with Explicit axes treated as Auto, for indexing that has no rule on them."""
    if not result.mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, axes=result.mesh.explicit_axes, out_sharding=result)


def take(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[index]` for indices in bounds, with the result's sharding named on Explicit axes.

    JAX cannot infer it if `array` is split, or if `vmap` splits a batch of `index` alone.
    """
    array, mesh, sharding = untagged(jnp.asarray(array)), mesh_of((array, index)), None
    if mesh.explicit_axes:
        index = replicate(index)
        sharding = NamedSharding(mesh, PartitionSpec(*spec_of(index), *spec_of(array)[1:]))
    return array.at[index].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding
    )


def vary_together(tree: Tree) -> Tree:
    """Inside `shard_map`, make every array vary over all the axes that any of them does."""
    kinds = [jax.typeof(leaf).mat for leaf in jax.tree.leaves(tree)]
    axes = frozenset().union(*(kind.varying | kind.reduced for kind in kinds))

    def vary(leaf: jax.Array) -> jax.Array:
        kind = jax.typeof(leaf).mat
        # One cast takes either `reduced` axes or invariant ones.
        for missing in (kind.reduced, axes - kind.varying - kind.reduced):
            leaf = lax.pcast(leaf, tuple(sorted(missing)), to="varying") if missing else leaf
        return leaf

    return jax.tree.map(vary, tree)


def after(earlier: jax.Array, array: jax.Array) -> jax.Array:
    """`array`, for work on a shard that must not start before `earlier` is computed.

    XLA's scheduler orders kernels so as to hide collectives, and heeds memory only once half of
    the device's is taken. On one device it has nothing to hide, so there this does nothing.
    """
    mesh = mesh_of(earlier)
    if shard_count(mesh, mesh.manual_axes) == 1:
        return array
    return lax.optimization_barrier((lax.stop_gradient(earlier), array))[1]
