"""Running a whole layer on each device's own rows and experts, where Explicit axes allow it.

Left to themselves the primitives would add up the hidden rows over the expert axes after every
GEMM, and could keep no quantized residuals.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.recipes import TrainingFormats
from jax_sgmm._src.layers.stages import Stage


class MeshLayout(NamedTuple):
    """The mesh axes that split the rows and those that split the experts."""

    mesh: AbstractMesh
    rows: tuple[str, ...]
    experts: tuple[str, ...]


def _specs(stages: tuple[Stage, ...]) -> list[PartitionSpec]:
    return [meshes.spec_of(leaf) for leaf in jax.tree.leaves(stages)]


def find_layout(
    x: jax.Array, stages: tuple[Stage, ...], formats: TrainingFormats | None
) -> MeshLayout | None:
    """The layout, or None if the layer must be split GEMM by GEMM."""
    mesh = meshes.mesh_of((x, stages))
    if not mesh.explicit_axes or mesh.auto_axes or mesh.manual_axes:
        return None
    experts = meshes.axes_of(_specs(stages)[0][0])
    tokens = meshes.axes_of(meshes.spec_of(x)[0])
    rows = tuple(axis for axis in tokens if axis not in experts)
    within = {
        axis for spec in _specs(stages) for entry in spec[1:] for axis in meshes.axes_of(entry)
    }
    # Weights may be gathered only along the axes of the rows, which is FSDP.
    if meshes.shard_count(mesh, within - set(rows)) > 1:
        return None
    if formats and not formats.has_local_scales and meshes.shard_count(mesh, rows) > 1:
        return None
    return MeshLayout(mesh, rows, experts)


def first_index(axes: tuple[str, ...], count: int) -> jax.Array | int:
    """Where this device's `count` items start, among those that `axes` split."""
    return lax.axis_index(axes) * count if axes else 0


def run_on_shards(layout: MeshLayout, body: Callable, by_row: Any, by_expert: Any) -> jax.Array:
    """The sum over the expert axes of `body(by_row, by_expert)`, like `by_row`'s first leaf."""
    x = jax.tree.leaves(by_row)[0]
    mesh, rows, experts = layout

    def spec(leaf: jax.Array, axes: tuple[str, ...]) -> PartitionSpec:
        return PartitionSpec(axes or None, *[None] * (leaf.ndim - 1))

    def expert_spec(leaf: jax.Array) -> PartitionSpec:
        """Weights that are `reduced` over the rows' axes get a gradient without an all-reduce."""
        tags = jax.typeof(leaf).sharding.spec.reduced & set(rows)
        return PartitionSpec(*spec(leaf, experts), reduced=tags)

    def add_up(by_row: Any, by_expert: Any) -> jax.Array:
        share = body(by_row, by_expert)
        return (lax.psum(share, experts) if experts else share).astype(x.dtype)

    specs = (
        jax.tree.map(lambda leaf: spec(leaf, rows), by_row),
        jax.tree.map(expert_spec, by_expert),
    )
    placed = jax.tree.map(lambda a, spec: meshes.reshard(a, mesh, spec), (by_row, by_expert), specs)
    per_row = PartitionSpec(rows or None)
    # With nothing to split, a `vmap` may hold every axis of the mesh and leave `shard_map` none.
    on_shards = jax.shard_map(add_up, mesh=mesh, in_specs=specs, out_specs=per_row)
    result = (on_shards if rows or experts else add_up)(*placed)
    return meshes.reshard(result, mesh, PartitionSpec(meshes.spec_of(x)[0], None))
