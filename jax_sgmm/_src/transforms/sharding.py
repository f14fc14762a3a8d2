"""How a call is split over a mesh, and the two ways of running it there."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.jax_workarounds import NO_MESH
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.transforms import batching
from jax_sgmm._src.transforms.fingerprint import fingerprint
from jax_sgmm._src.transforms.operation import Call, Dims, Signature, Split, position

AnyMesh = Mesh | AbstractMesh
# Labels claim mesh axes in this order: batches (0), groups (1), rows (2), and all others.
_FEATURES = 3


def _priority(name: str) -> int:
    return {"batch": 0, "g": 1, "m": 2}.get(name.rstrip("0123456789"), _FEATURES)


def _requests(signature: Signature, specs: Sequence[PartitionSpec]) -> list[tuple[str, Axes]]:
    """Each label with the mesh axes that some array splits it over, strongest claim first.

    Groups outrank rows, so that experts stay where they are. Rows outrank K and N, which is
    FSDP. Among K and N the weights decide, since they are the arrays of the highest rank.
    """
    arrays = sorted(zip(signature.dims, specs, strict=False), key=lambda pair: -len(pair[0]))
    requests = [
        (dim.name, meshes.axes_of(entry))
        for dims, spec in arrays
        for dim, entry in zip(dims, spec.partitions, strict=False)
        if entry is not None
    ]
    return sorted(requests, key=lambda request: _priority(request[0]))


def _can_split(signature: Signature, name: str, shards: int) -> bool:
    dims = [dim for dims in signature.dims for dim in dims if dim.name == name]
    size = signature.size(name)
    return all(not dim.whole and (shards == 1 or size % (shards * dim.unit) == 0) for dim in dims)


def plan(signature: Signature, mesh: AnyMesh, specs: Sequence[PartitionSpec]) -> Split:
    """Choose a split, given the specs of the operands and, if they are known, of the results."""
    split: dict[str, Axes] = {}
    for name, wanted in _requests(signature, specs):
        taken = set(itertools.chain(*split.values()))
        axes = tuple(axis for axis in wanted if axis not in taken)
        while axes and not _can_split(signature, name, meshes.shard_count(mesh, axes)):
            axes = axes[:-1]
        if axes and name not in split:
            split[name] = axes
    return split


def spec_of(dims: Dims, split: Split, unreduced: frozenset[str] = frozenset()) -> PartitionSpec:
    """The spec of an array under `split`."""
    return PartitionSpec(*(split.get(dim.name) for dim in dims), unreduced=unreduced)


def restore_rows(
    signature: Signature, mesh: AnyMesh, specs: Sequence[PartitionSpec], split: Split
) -> Split:
    """The split of the results, once rows that had to be gathered are handed back."""
    rows = next((axes for name, axes in _requests(signature, specs) if name == "m"), ())
    kept = {dim.name for dims in signature.result_dims for dim in dims}
    if any(set(rows) & set(split[name]) for name in kept & set(split)):
        return split
    units = [dim.unit for dims in signature.result_dims for dim in dims if dim.name == "m"]
    aligned = signature.size("m") % (meshes.shard_count(mesh, rows) * math.lcm(*units)) == 0
    return {**split, "m": rows} if rows and aligned else split


def _run_shard(
    call: Call, backend: Backend, mesh: AnyMesh, split: Split, *operands: jax.Array
) -> list[jax.Array]:
    split = {name: axes for name, axes in split.items() if meshes.shard_count(mesh, axes) > 1}
    signature = call.signature(operands)

    def localize(operand: jax.Array, dims: Dims) -> jax.Array:
        if "m" not in split or position(dims, "edge") is None:
            return operand
        rows = signature.size("m")
        return jnp.clip(operand - lax.axis_index(split["m"]) * rows, 0, rows)

    return batching.run(call, backend, split, list(map(localize, operands, signature.operand_dims)))


def on_explicit_axes(call: Call, backend: Backend, *operands: jax.Array) -> list[jax.Array]:
    """Run `call` as the types of its operands say."""
    signature, mesh = call.signature(operands), meshes.mesh_of(operands)
    split = plan(signature, mesh, [meshes.spec_of(operand) for operand in operands])
    unreduced = call.operation.unreduced_axes(split)
    out_specs = [spec_of(dims, split, unreduced) for dims in signature.result_dims]
    leading = [axis for axis in mesh.axis_names if axis in unreduced and call.stacks_partial_sums]
    if leading:
        out_specs = [PartitionSpec(*leading, *spec.partitions) for spec in out_specs]

    def run_shard(*shards: jax.Array) -> list[jax.Array]:
        results = _run_shard(call, backend, mesh, split, *shards)
        return [lax.expand_dims(result, range(len(leading))) for result in results]

    return jax.shard_map(
        run_shard,
        mesh=mesh,
        in_specs=tuple(spec_of(dims, split) for dims in signature.operand_dims),
        out_specs=out_specs,
        axis_names=frozenset(mesh.explicit_axes),
        check_vma=False,
    )(*meshes.untagged(operands))


def _propagation_rule(signature: Signature) -> dict[str, Any]:
    """The labels in Shardy's notation, where a whole dimension is one that nothing else shares."""
    whole = {dim.name for dims in signature.dims for dim in dims if dim.whole}
    fresh: Iterator[str] = (f"whole{index}" for index in itertools.count())

    def side(arrays: list[Dims]) -> str:
        factors = [[next(fresh) if d.name in whole else d.name for d in dims] for dims in arrays]
        return ", ".join(map(" ".join, factors))

    names = dict.fromkeys(dim.name for dims in signature.dims for dim in dims)
    features = tuple(name for name in names if _priority(name) == _FEATURES and name not in whole)
    return {
        "sharding_rule": f"{side(signature.operand_dims)} -> {side(signature.result_dims)}",
        # Shardy propagates these last. Otherwise the largest array would win a mesh axis, and under
        # FSDP a result would be split like the weights instead of by rows.
        "permutation_factors": features,
    }


def on_auto_axes(call: Call, backend: Backend, *operands: jax.Array) -> Sequence[jax.Array]:
    """Run `call` as XLA's partitioner will later decide."""
    signature = call.signature(operands)

    def partition(mesh: Mesh, arguments: tuple, results: tuple) -> tuple[Any, ...]:
        shardings = [array.sharding for array in (*arguments, *results)]
        split = plan(signature, mesh, [sharding.spec for sharding in shardings])

        def run_shard(*shards: jax.Array) -> tuple[jax.Array, ...]:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return tuple(_run_shard(call, backend, mesh, split, *shards))

        def place(arrays: list[Dims]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, spec_of(dims, split)) for dims in arrays)

        return mesh, run_shard, place(signature.result_dims), place(signature.operand_dims)

    # The jit keeps constants out of the outer jaxpr, where custom_partitioning refuses them.
    whole = jax.jit(lambda *arrays: tuple(batching.run(call, backend, {}, arrays)))
    # The cache's key sees the program but not the callback, which alone holds the options.
    with set_xla_metadata(jax_sgmm_call=fingerprint(call, backend)):
        partitioned = custom_partitioning(lambda *arrays: whole(*arrays))
        partitioned.def_partition(partition, **_propagation_rule(signature))
        return partitioned(*operands)
