"""A layer's layout on a mesh: what `Parallel` says, completed from the arguments' types."""

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh

from jax_sgmm._src.core import collectives, jax_workarounds, meshes, operands
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.operands import Layout
from jax_sgmm._src.core.parallel import Parallel, named_axes, token_entries
from jax_sgmm._src.layers.layer import Layer, Projection, Weights, joins_halves
from jax_sgmm._src.layers.local import Projections

# Split GEMM by GEMM, a training step sends about 5 times the bytes of its sorted rows, and holds
# over 3 times those bytes. With gathered weights it sends at most 3 times the weights' bytes, and
# holds at most 2.5 times those. So gathering wins up to about this ratio of weights to rows.
_WEIGHT_BYTES_PER_ROW_BYTE = 1.5


class WeightAxes(NamedTuple):
    """The mesh axes that split K and N of one weight."""

    width: tuple[Axes, Axes]
    gathered: tuple[Axes, Axes]

    @property
    def split(self) -> tuple[Axes, Axes]:
        return self.width[0] + self.gathered[0], self.width[1] + self.gathered[1]


class MeshLayout(NamedTuple):
    """Where a layer's arrays lie while it runs whole on each shard."""

    mesh: Mesh | AbstractMesh
    tokens: tuple[Axes, ...]  # for each leading dimension
    experts: Axes
    width: Axes
    weights: tuple[tuple[WeightAxes, ...], ...]  # for each weight of each projection
    manual: bool  # whether the arguments are shards already

    @property
    def token_axes(self) -> Axes:
        return sum(self.tokens, ())

    @property
    def axes(self) -> Axes:
        """Those over which devices differ in their tokens, experts or width."""
        return _distinct(self.token_axes + self.experts + self.width)

    def exchanged(self, axes: Axes) -> Axes:
        """Those of `axes` that split the tokens too."""
        return tuple(axis for axis in axes if axis in self.token_axes)

    def shard_count(self, axes: Axes) -> int:
        """Into how many pieces the layer itself cuts a dimension that `axes` split."""
        return 1 if self.manual else meshes.shard_count(self.mesh, axes)


def _distinct(axes: Iterable[str]) -> Axes:
    return tuple(dict.fromkeys(axes))


def _without(axes: Axes, others: Collection[str]) -> Axes:
    return tuple(axis for axis in axes if axis not in others)


def named_layout(parallel: Parallel, arrays: object) -> MeshLayout:
    """What `parallel` alone says, without the weights' axes. Its mesh may be empty."""
    mesh, named = meshes.mesh_of(arrays), named_axes(parallel)
    manual = bool(mesh.manual_axes) or any(map(collectives.is_bound, sum(named.values(), ())))
    used = mesh if parallel.mesh is None or manual else parallel.mesh
    return MeshLayout(used, token_entries(parallel), named["experts"], named["width"], (), manual)


def _typed_axes(weights: Weights) -> tuple[Axes, ...]:
    """The Explicit axes that split G, K and N."""
    if weights.master is not None:
        stored = tuple(map(meshes.axes_of, meshes.spec_of(weights.master)))
        return operands.swap_axes_if(weights.transposed, stored)
    assert weights.forward is not None
    g, n, k = map(meshes.axes_of, meshes.spec_of(weights.forward.data))
    return g, k, n


def _unusable_axes(layout: MeshLayout, busy: Axes) -> Axes:
    # JAX cannot differentiate a nested `shard_map`, so beside a manual axis no other is used.
    if layout.manual:
        return layout.mesh.axis_names
    return busy + jax_workarounds.batch_axes(layout.mesh)


def _extended(layout: MeshLayout, axes: Axes, typed: Axes, size: int) -> Axes:
    return axes + typed if size % layout.shard_count(axes + typed) == 0 else axes


def with_typed_tokens(layout: MeshLayout, x: jax.Array, busy: Axes = ()) -> MeshLayout:
    """The layout with the further Explicit axes that split the leading dimensions of `x`."""
    given, taken = (
        (*layout.tokens, *[()] * x.ndim),
        layout.token_axes + _unusable_axes(layout, busy),
    )
    tokens = tuple(
        _extended(layout, axes, _without(meshes.axes_of(typed), taken), size)
        for axes, typed, size in zip(given, meshes.spec_of(x), x.shape[:-1], strict=False)
    )
    return layout._replace(tokens=tokens)


def find_layout(
    parallel: Parallel, x: jax.Array, projections: Projections, busy: Axes = ()
) -> MeshLayout:
    """The layout. An Explicit axis that `parallel` leaves free splits what the types say.

    `busy` are the axes that a `vmap` splits its batch over.
    """
    layout, named = named_layout(parallel, (x, projections)), named_axes(parallel)
    tokens, busy = with_typed_tokens(layout, x, busy).tokens, _unusable_axes(layout, busy)
    extended = functools.partial(_extended, layout)
    taken = named["experts"] + named["width"] + named["fsdp"] + busy
    first, of_tokens = projections[0][0], sum(tokens, ())
    (g, _, n), (count, _, columns) = _typed_axes(first), first.shape
    experts = extended(layout.experts, _without(g, taken), count)
    width = extended(layout.width, _without(n, taken + of_tokens), columns)

    def axes_of(weights: Weights, is_down: bool) -> WeightAxes:
        fsdp = named["fsdp"]
        by_width, by_fsdp = ((width, ()), ((), fsdp)) if is_down else (((), width), (fsdp, ()))
        k, n = (
            extended(split + fsdp, _without(typed, taken + experts + width), size)[len(split) :]
            for split, fsdp, typed, size in zip(
                by_width, by_fsdp, _typed_axes(weights)[1:], weights.shape[1:], strict=True
            )
        )
        axes = WeightAxes(by_width, (k, n))
        # XLA gathers a `Quantized` whose shards would cut its blocks.
        is_cut = not layout.manual and cuts_blocks(layout, weights, axes.split)
        return axes._replace(gathered=((), ())) if is_cut else axes

    weights = tuple(
        tuple(axes_of(w, index == 1) for w in projection)
        for index, projection in enumerate(projections)
    )
    return layout._replace(tokens=tokens, experts=experts, width=width, weights=weights)


def cuts_blocks(
    layout: MeshLayout, weights: Weights, split: tuple[Axes, Axes], halves: int = 1
) -> bool:
    """Whether splitting K and N, or each of N's `halves`, cuts a block of a quantized weight."""
    k, n = weights.shape[1], weights.shape[2] // halves
    k, n = k // layout.shard_count(split[0]), n // layout.shard_count(split[1])
    return any(
        operands.cuts_blocks(operand.format, (n, k), split[::-1])
        if operand.layout is Layout.K_MAJOR
        else operands.cuts_blocks(operand.format, (k, n), split)
        for operand in (weights.forward, weights.dgrad)
        if operand is not None and operand.format is not None
    )


def width_fits(layer: Layer, layout: MeshLayout, projections: Projections) -> bool:
    """Whether each shard of the width holds whole blocks, and as much of the gate as of up."""
    halves = (1 + joins_halves(layer, projections[0]), 1)
    if projections[0][0].shape[2] % (halves[0] * layout.shard_count(layout.width)):
        return False
    width = layout.width if layout.shard_count(layout.width) > 1 else ()
    return not any(
        cuts_blocks(layout, weights, split, count)
        for projection, split, count in zip(
            projections, [((), width), (width, ())], halves, strict=False
        )
        for weights in projection
    )


def fsdp_fits(layout: MeshLayout, projections: Projections) -> bool:
    """Whether each shard that the layer gathers holds whole blocks."""
    pairs = zip(sum(projections, ()), sum(layout.weights, ()), strict=True)
    return not any(
        cuts_blocks(layout, weights, axes.gathered)
        for weights, axes in pairs
        if layout.manual and collectives.device_count(sum(axes.gathered, ())) > 1
    )


def without_w_quantized(projections: Projections) -> Projections:
    """The weights without the copies that only save quantizing them."""
    up, down = (
        tuple(w if w.frozen else dataclasses.replace(w, forward=None, dgrad=None) for w in weights)
        for weights in projections
    )
    return up, down


def fitted_layout(
    layer: Layer, parallel: Parallel, x: jax.Array, projections: Projections, busy: Axes
) -> tuple[MeshLayout, Projections]:
    """The layout, and the weights without `w_quantized` if it would cut the blocks of that."""
    layout = find_layout(parallel, x, projections, busy)
    if not (width_fits(layer, layout, projections) and fsdp_fits(layout, projections)):
        projections = without_w_quantized(projections)
        layout = find_layout(parallel, x, projections, busy)
    return layout, projections


def moves_weights(layer: Layer, layout: MeshLayout, up: Projection) -> bool:
    """Whether weights must travel for another reason than that the tokens are split."""
    gathered = {a for each in layout.weights for axes in each for a in sum(axes.gathered, ())}
    regrouped = layout.width if joins_halves(layer, up) else ()
    return layout.shard_count((*gathered - set(layout.token_axes), *regrouped)) > 1


def weights_are_cheaper(x: jax.Array, rows: int, projections: Projections) -> bool:
    """Whether moving the weights costs fewer bytes and less memory than moving `rows` rows."""
    arrays = [w.forward if w.master is None else w.master for w in sum(projections, ())]
    weight_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))
    return weight_bytes <= _WEIGHT_BYTES_PER_ROW_BYTE * rows * x.shape[-1] * x.dtype.itemsize


def with_tokens_on_auto_axes(layout: MeshLayout, x: jax.Array, busy: Axes) -> MeshLayout:
    """The layout with each free Auto axis on the first dimension of the tokens that it divides."""
    tokens = list(layout.tokens)
    for axis in _without(tuple(layout.mesh.auto_axes), busy):
        for index, size in enumerate(x.shape[:-1]):
            if size % layout.shard_count((*tokens[index], axis)) == 0:
                tokens[index] += (axis,)
                break
    return layout._replace(tokens=tuple(tokens))
