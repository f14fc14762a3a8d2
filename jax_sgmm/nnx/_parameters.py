"""Drawing the weights of `MoE`, and placing its variables on a mesh."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_sgmm._src.container import Quantized, structure_of
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.operands import swap_axes_if
from jax_sgmm._src.core.parallel import Parallel, named_axes

Split = tuple[Axes, ...]  # for each dimension of an array, the mesh axes that split it

# For each dimension of each array of the experts, the field of `Parallel` that splits it.
SPLIT_BY: dict[str, tuple[str | None, ...]] = {
    "w_in": ("experts", "fsdp", "width"),
    "w_out": ("experts", "width", "fsdp"),
    "b_in": ("experts", "width"),
    "b_out": ("experts", None),
    # The factors of an adapter are split as its weight is, and never along their rank.
    "w_in.a": ("experts", "fsdp", None),
    "w_in.b": ("experts", None, "width"),
    "w_out.a": ("experts", "width", None),
    "w_out.b": ("experts", None, "fsdp"),
}


class FrozenWeight(nnx.Variable):
    """A variable that holds a `Quantized`. It is no `nnx.Param`, so no optimizer sees it."""

    @property
    def sharding(self) -> NamedSharding | None:
        """What its leaves share. On a mesh, `nnx.eval_shape` crashes on a pytree without this."""
        metadata = self.get_metadata()
        mesh = metadata.get("mesh") or jax.sharding.get_abstract_mesh()
        spec = PartitionSpec(*metadata.get("out_sharding", ()))
        return None if mesh.empty else NamedSharding(mesh, spec)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where `parallel` puts the experts' arrays, which its methods take by name."""

    parallel: Parallel

    @property
    def mesh(self) -> Mesh | AbstractMesh:
        """That of `parallel`, or else that of `jax.set_mesh`, which may be empty."""
        mesh = self.parallel.mesh
        return jax.sharding.get_abstract_mesh() if mesh is None else mesh

    def split(self, name: str, shape: tuple[int, ...]) -> Split:
        """How the array `name` is split. Refuses axes that are unknown or do not divide it."""
        split = []
        for field, size in zip(SPLIT_BY[name], shape, strict=True):
            axes = () if field is None else named_axes(self.parallel)[field]
            if axes and self.mesh.empty:
                raise ValueError(
                    "parallel needs a mesh here; use jax.set_mesh(mesh), or Parallel(mesh=mesh)"
                )
            if not set(axes) <= set(self.mesh.axis_names):
                raise ValueError(
                    f"parallel's {field} is {axes}, but the mesh has only {self.mesh.axis_names}"
                )
            if size % (count := meshes.shard_count(self.mesh, axes)):
                raise ValueError(
                    f"parallel's {field} splits {name} of shape {shape} over the {count} devices "
                    f"of {axes}, which do not divide {size}; use other axes, or pad that dimension"
                )
            split.append(axes)
        return tuple(split)

    def sharding_of_experts(self) -> NamedSharding | PartitionSpec | None:
        """What splits a stack's first axis alone, as `load_experts` takes it."""
        # A size of 0 leaves only the axes themselves to be checked.
        axes, _ = self.split("b_out", (0, 0))
        if not axes:
            return None
        spec, mesh = PartitionSpec(axes), self.mesh
        return NamedSharding(mesh, spec) if isinstance(mesh, Mesh) else spec

    def draw(
        self, name: str, init: Initializer, key: jax.Array, shape: tuple[int, ...], dtype: np.dtype
    ) -> jax.Array:
        """A random weight `[G, K, N]`, whose values do not depend on how it is split."""
        split = self.split(name, shape)
        return _draw(key, init, shape, dtype, split, self.mesh if any(split) else None)

    def variable(
        self,
        name: str,
        value: jax.Array | Quantized,
        dtype: np.dtype | None,
        kind: type[nnx.Param] = nnx.Param,
    ) -> nnx.Variable:
        """An array as a parameter in `dtype`, or a `Quantized` as an untrained variable."""
        split = self.split(name, value.shape)
        if isinstance(value, Quantized):
            return self._frozen(value, split)
        # The cast comes second, so that no device holds the whole array in a wider dtype.
        placed = self._placed(value, split)
        return kind(placed if dtype is None else placed.astype(dtype), **self._metadata(split))

    def _frozen(self, weight: Quantized, split: Split) -> nnx.Variable:
        stored = swap_axes_if(structure_of(weight).transposed, split)

        def split_of(leaf: jax.Array) -> Split:
            # An axis may have fewer scales than devices. Such scales stay whole on that axis.
            return tuple(
                () if size % meshes.shard_count(self.mesh, axes) else axes
                for axes, size in zip(stored, leaf.shape, strict=False)
            )

        variable = FrozenWeight(jax.tree.map(lambda x: self._placed(x, split_of(x)), weight))
        # Flax keeps one spec for all leaves, so it can name only what splits every one of them.
        by_dimension = zip(*map(split_of, jax.tree.leaves(weight)), strict=False)
        common = tuple(axes[0] if all(axes) else () for axes in by_dimension)
        for key, entry in self._metadata(common).items():
            variable.set_metadata(key, entry)
        return variable

    def _placed(self, array: jax.Array, split: Split) -> jax.Array:
        if not any(split):
            return jnp.asarray(array)
        if not isinstance(array, jax.core.Tracer):
            spec, mesh = PartitionSpec(*_spec_entries(split)), self.mesh
            array = jax.device_put(
                array, NamedSharding(mesh, spec) if isinstance(mesh, Mesh) else spec
            )
        # Under `jit`, Flax knows which operation shards an array on each type of mesh.
        return nnx.Variable(array, **self._metadata(split)).get_value()

    def _metadata(self, split: Split) -> dict:
        if not any(split):
            return {}
        return {"out_sharding": _spec_entries(split), "mesh": self.parallel.mesh}


def placement_of(parallel: object) -> Placement:
    """The placement for the argument `parallel` of `MoE`."""
    if not isinstance(parallel, Parallel | None):
        raise TypeError(f"parallel must be a jax_sgmm.Parallel or None, but was {parallel!r}")
    return Placement(parallel or Parallel())


def _spec_entries(split: Split) -> tuple[str | Axes | None, ...]:
    return tuple(axes[0] if len(axes) == 1 else axes or None for axes in split)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _draw(
    key: jax.Array,
    init: Initializer,
    shape: tuple[int, ...],
    dtype: np.dtype,
    split: Split,
    mesh: Mesh | AbstractMesh | None,
) -> jax.Array:
    """Each device draws its own experts, one at a time, and keeps its own part of each."""

    def own_range(dimension: int) -> tuple[jax.Array | int, int]:
        """The start and the size of this device's part of a dimension."""
        if not (axes := split[dimension]):
            return 0, shape[dimension]
        size = shape[dimension] // lax.axis_size(axes)
        return lax.axis_index(axes) * size, size

    def draw_shard(key: jax.Array) -> jax.Array:
        (first, *starts), (count, *sizes) = zip(*map(own_range, range(3)), strict=True)

        def draw_expert(index: jax.Array) -> jax.Array:
            # As a stack of one, it has a fan-in of K whether or not `init` has `batch_axis=0`.
            matrix = init(jax.random.fold_in(key, index), (1, *shape[1:]), dtype)[0]
            return lax.dynamic_slice(matrix, starts, sizes)

        return lax.map(draw_expert, first + jnp.arange(count, dtype=jnp.int32))

    if mesh is None:
        return draw_shard(key)
    spec = PartitionSpec(*_spec_entries(split))
    return jax.shard_map(
        draw_shard, mesh=mesh, in_specs=PartitionSpec(), out_specs=spec, check_vma=False
    )(key)
