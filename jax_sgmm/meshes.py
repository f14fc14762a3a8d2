"""Reading and matching the shardings that JAX keeps in the types of arrays."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def mesh_of_types(types: Iterable[Any]) -> AbstractMesh:
    """The mesh of the context, or else the one that some type is sharded on; it may be empty."""
    context = jax.sharding.get_abstract_mesh()
    candidates = (context, *(array.sharding.mesh for array in types))
    return next((mesh for mesh in candidates if not mesh.empty), context)


def mesh_of(tree: Any) -> AbstractMesh:
    """`mesh_of_types` for a pytree of arrays."""
    return mesh_of_types(map(jax.typeof, jax.tree.leaves(tree)))


def spec_of(array: Any) -> PartitionSpec:
    """How `array` is split over Explicit axes, with one entry for each dimension."""
    return jax.typeof(array).sharding.spec


def axes_of(entry: Any) -> tuple[str, ...]:
    """One entry of a spec as a tuple of mesh axes."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def shard_count(mesh: Mesh | AbstractMesh, axes: Iterable[str]) -> int:
    """Into how many pieces `axes` cut a dimension."""
    return math.prod(mesh.shape[axis] for axis in axes)


def may_be_split(tree: Any) -> bool:
    """Whether the arrays are seen from outside `shard_map` on a mesh of several devices."""
    mesh = mesh_of(tree)
    return shard_count(mesh, (*mesh.auto_axes, *mesh.explicit_axes)) > 1


def sharding_model(array: jax.Array | None) -> jax.Array | None:
    """`array` as a model for its gradient's sharding, on Auto axes, where types do not tell it."""
    mesh = mesh_of(array)
    return lax.stop_gradient(array) if shard_count(mesh, mesh.auto_axes) > 1 else None


def reshard(array: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    """`array` with `spec` on the Explicit axes of `mesh`, if it has any."""
    current = jax.typeof(array).sharding
    if not mesh.explicit_axes or (current.mesh == mesh and current.spec == spec):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, spec))


def replicate(array: jax.Array) -> jax.Array:
    """`array` whole on every device along Explicit axes."""
    return reshard(array, mesh_of(array), PartitionSpec(*[None] * array.ndim))


def shard_like(array: jax.Array, like: Any) -> jax.Array:
    """`array` with the sharding of the type `like`."""
    return reshard(array, mesh_of_types([like, jax.typeof(array)]), like.sharding.spec)


def left_to_partitioner(function: Callable, result: NamedSharding) -> Callable:
    """`function` with Explicit axes treated as Auto, for indexing that has no rule on them."""
    if not result.mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, axes=result.mesh.explicit_axes, out_sharding=result)


def vary_together(tree: Tree) -> Tree:
    """Inside `shard_map`, make every array vary over all the axes that any of them does."""
    leaves = jax.tree.leaves(tree)
    axes = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in leaves))

    def vary(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - jax.typeof(leaf).mat.varying))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, tree)
