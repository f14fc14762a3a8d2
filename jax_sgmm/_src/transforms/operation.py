"""What a primitive must say about itself; batching and sharding are derived from that.

Every dimension of every array has a label, as in `einsum`:

    k       a dimension that devices may split, together with all others of that name
    k/128   the same, with one entry for every 128 positions, so that shards must hold whole blocks
    k!      a dimension that must stay whole
    _       an unrelated dimension, which also stays whole

Three names have a fixed meaning: `m` is the ragged axis, `g` counts groups, and `edge` marks the
bounds, which hold positions along `m`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core.meshes import Axes

Inputs = TypeVar("Inputs", bound=tuple)
Labels = Mapping[str, str | list[str]]  # by input; one that is a pytree has an entry for each leaf
Split = Mapping[str, Axes]  # the mesh axes over which each label is split


class Dim(NamedTuple):
    """A parsed label."""

    name: str
    unit: int = 1
    whole: bool = False


Dims = tuple[Dim, ...]


def _parse(labels: str) -> Dims:
    def parse(label: str) -> Dim:
        name, _, unit = label.rstrip("!").partition("/")
        return Dim(name, int(unit or 1), whole=name == "_" or label.endswith("!"))

    return tuple(map(parse, labels.split()))


def position(dims: Dims, *names: str) -> int | None:
    """The first axis that has one of `names`."""
    return next((axis for axis, dim in enumerate(dims) if dim.name in names), None)


@dataclasses.dataclass(frozen=True)
class Result:
    """The type and labels of one result."""

    shape: tuple[int, ...]
    dtype: np.dtype
    labels: str


class Operation(Generic[Inputs]):
    """The static part of a call.

    `inputs` is a `NamedTuple` of pytrees with no batch axes, in which None means absent. A further
    input is a field there and an entry in `labels`; a further result is a `Result` in `results`.
    """

    @property
    def scope(self) -> str:
        """The name that its kernels have in a profile."""
        raise NotImplementedError

    @property
    def couples_rows(self) -> bool:
        """Whether a result's row depends on other rows of its group, which labels cannot show."""
        return False

    def unreduced_axes(self, split: Split) -> frozenset[str]:
        """The mesh axes over which `run` leaves its results as partial sums."""
        return frozenset()

    def labels(self, inputs: Inputs) -> Labels:
        """The labels of each input, by name. Those of absent inputs are ignored."""
        raise NotImplementedError

    def results(self, inputs: Inputs) -> Any:
        """A pytree of `Result`s."""
        raise NotImplementedError

    def run(self, backend: Backend, split: Split, inputs: Inputs) -> Any:
        """One device's results, with whatever collectives `split` calls for."""
        raise NotImplementedError

    def jvp(self, inputs: Inputs, tangents: Inputs) -> tuple[Any, Any]:
        """The results and their tangents. A zero in `tangents` is None."""
        raise NotImplementedError

    def transpose(
        self, inputs: Inputs, cotangent: jax.Array, dtype: np.dtype, unreduced: frozenset[str]
    ) -> jax.Array:
        """The cotangent of the one array that is missing from `inputs`.

        It may be left as partial sums over the mesh axes in `unreduced`.
        """
        raise NotImplementedError

    def transpose_shared(
        self, inputs: Inputs, cotangent: jax.Array, dtype: np.dtype
    ) -> jax.Array | None:
        """`transpose`, summed over a leading batch axis that all but the missing array have.

        None leaves it to a cotangent for each member.
        """
        return None


class Signature(NamedTuple):
    """The flat operands and results of a call, batch axes included."""

    operand_dims: list[Dims]
    result_dims: list[Dims]
    operands: list[jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]
    result_tree: jax.tree_util.PyTreeDef

    @property
    def dims(self) -> list[Dims]:
        return self.operand_dims + self.result_dims

    def size(self, name: str) -> int:
        """How many positions a label has, or 0 if no array has one entry for each."""
        for dims, array in zip(self.dims, self.operands + self.results, strict=True):
            for dim, size in zip(dims, array.shape, strict=True):
                if dim.name == name and dim.unit == 1:
                    return size
        return 0


@dataclasses.dataclass(frozen=True)
class Call:
    """An operation on flat operands, under any number of `vmap`s.

    `batches` has, for each `vmap` from the outermost, which operands have a leading axis for it.
    """

    operation: Operation
    tree: jax.tree_util.PyTreeDef = dataclasses.field(repr=False)
    batches: tuple[tuple[bool, ...], ...] = ()
    stacks_partial_sums: bool = False  # as leading axes, in place of an `unreduced` result

    @property
    def inner(self) -> "Call":
        """The call on one member of the outermost batch."""
        return dataclasses.replace(self, batches=self.batches[1:])

    def signature(self, operands: Sequence[Any]) -> Signature:
        shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
        if self.batches:
            return self._batched_signature(shapes)
        inputs = self.tree.unflatten(shapes)
        labels = self.operation.labels(inputs)
        given = [labels[name] for name, value in inputs._asdict().items() if value is not None]
        results, tree = jax.tree.flatten(self.operation.results(inputs))
        return Signature(
            list(map(_parse, jax.tree.leaves(given))),
            [_parse(result.labels) for result in results],
            shapes,
            [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results],
            tree,
        )

    def _batched_signature(self, shapes: list[jax.ShapeDtypeStruct]) -> Signature:
        mapped, batch = self.batches[0], (Dim(f"batch{len(self.batches)}"),)
        size = shapes[mapped.index(True)].shape[0]
        inner = self.inner.signature(
            [x.update(shape=x.shape[has:]) for x, has in zip(shapes, mapped, strict=True)]
        )
        return Signature(
            [batch * has + dims for dims, has in zip(inner.operand_dims, mapped, strict=True)],
            [batch + dims for dims in inner.result_dims],
            shapes,
            [result.update(shape=(size, *result.shape)) for result in inner.results],
            inner.result_tree,
        )
