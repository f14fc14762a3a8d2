"""One projection of a layer: its weights, and its forward GEMM, dgrad and wgrad."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_sgmm._src import ops
from jax_sgmm._src.container import Quantized, as_operand
from jax_sgmm._src.core import meshes, operands, runs
from jax_sgmm._src.core.activations import Activation
from jax_sgmm._src.core.gradient_guards import constant
from jax_sgmm._src.core.operands import Layout, Operand, swap_if
from jax_sgmm._src.core.recipes import TrainingFormats
from jax_sgmm._src.core.specs import (
    GemmInputs,
    GemmSpec,
    ProjectionInputs,
    ProjectionSpec,
    QuantizeInputs,
    QuantizeResult,
    QuantizeSpec,
    Shards,
)
from jax_sgmm._src.core.tiles import TILE
from jax_sgmm._src.layers.exchange import Exchange
from jax_sgmm._src.layers.stages import Branch, Stage
from jax_sgmm._src.ops.quantizer import NOT_DIFFERENTIABLE

# The tokens that rows come from, and each row's token.
Source = tuple[jax.Array | Operand, jax.Array] | None
# Up to this many rows a group, each half has a decode kernel of its own.
_DECODE_ROWS = 32


class Layer(NamedTuple):
    """The static description of a layer."""

    name: str
    activation: Activation | None
    formats: TrainingFormats | None
    exchange: Exchange = Exchange()
    window: int | None = None  # how many of the sorted rows one call takes, if not all
    shards: Shards = Shards()  # of the up projection, where its scales span devices
    # On a mesh each GEMM quantizes its own shard, since tiles do not add up over shards.
    deferred: bool = False

    @property
    def early_formats(self) -> TrainingFormats | None:
        """The formats that the layer itself quantizes to."""
        return None if self.deferred else self.formats

    @property
    def down(self) -> "Layer":
        """The layer as its down projection sees it, which contracts the width."""
        return self._replace(shards=Shards(self.shards.m, k=self.shards.n))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """The operands of one weight, and the arrays that its gradients go to."""

    master: jax.Array | None  # [G, K, N], or if `transposed`, [G, N, K]
    bias: jax.Array | None
    forward: Operand | None = None
    dgrad: Operand | None = None
    frozen: bool = dataclasses.field(default=False, metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """G, K and N."""
        if self.forward is None:
            assert self.master is not None
            return operands.swap_axes_if(self.transposed, self.master.shape)
        count, n, k = self.forward.data.shape
        return count, k, n


Projection = tuple[Weights, ...]  # one weight, (gate, up), or none for a projection left out


class Rows(NamedTuple):
    """Sorted rows, in the forms that GEMMs take."""

    rowwise: Operand | None = None  # for the forward GEMM and dgrad
    columnwise: Operand | None = None  # for wgrad
    dbias: jax.Array | None = None


def expert_count(projection: Projection) -> int:
    """How many matrices each of its weights holds."""
    return projection[0].shape[0]


def projections_of(stages: tuple[Stage, ...]) -> Any:
    """A projection for each stage that a user gave."""
    return tuple(tuple(map(_weights_of, stage)) for stage in stages)


def _weights_of(branch: Branch) -> Weights:
    weight, bias, prepared, transposed = (
        branch.weight,
        branch.bias,
        branch.prepared,
        branch.transposed,
    )
    if isinstance(weight, Quantized):
        master = weight.value if weight.value is None or transposed else weight.value.mT
        return Weights(master, bias, as_operand(weight), frozen=True, transposed=transposed)
    if prepared is None:
        return Weights(weight, bias, transposed=transposed)
    forward, dgrad = (as_operand(one) if one else None for one in lax.stop_gradient(prepared))
    dgrad = dgrad and dataclasses.replace(dgrad, layout=Layout.MN_MAJOR)
    return Weights(weight, bias, forward, dgrad, transposed=transposed)


def quantized_weights(layer: Layer, weights: Weights, for_dgrad: bool) -> tuple[Operand, Any]:
    """The right operands of the forward GEMM and, if asked for, of dgrad."""
    master, forward, dgrad = weights.master, weights.forward, weights.dgrad
    if forward or dgrad:
        # A second derivative would not find its way from these operands back to their source.
        (forward, dgrad), _ = constant(((forward, dgrad), master), NOT_DIFFERENTIABLE)
    elif formats := layer.early_formats:
        assert master is not None
        of_forward, of_dgrad = formats.of_weights
        spec = QuantizeSpec.of_weights(
            of_forward, of_dgrad if for_dgrad else None, weights.transposed
        )
        result = ops.quantize_forms(QuantizeInputs(master), spec)
        along_k, along_n = swap_if(weights.transposed, result.columnwise, result.rowwise)
        forward = along_k and of_forward and operands.from_stack(along_k, of_forward)
        dgrad = along_n and of_dgrad and operands.from_stack(along_n, of_dgrad, Layout.MN_MAJOR)
        dgrad = checkpoint_name(dgrad, f"{layer.name}_weights")
    layout = operands.weight_layout(weights.transposed)
    other = forward if weights.frozen or master is None else Operand(master, layout=layout)
    assert other is not None
    return forward or other, (dgrad or other) if for_dgrad else None


def forms(
    layer: Layer,
    bounds: jax.Array,
    *,
    gradient: bool = False,
    rowwise: bool = False,
    columnwise: bool = False,
    dbias: bool = False,
) -> QuantizeSpec:
    """The spec that gives these forms of a projection's input, or of its result's `gradient`."""
    _, forward, dgrad, wgrad = layer.early_formats or (None,) * 4
    by_rows = dgrad if gradient else forward
    of_rows = by_rows.a if rowwise and by_rows else None
    of_columns = wgrad[gradient] if columnwise and wgrad else None
    return QuantizeSpec(
        of_rows,
        of_columns,
        plain=(rowwise and not of_rows) or (columnwise and not of_columns),
        dbias=dbias,
        zero_padding=bool(of_columns) and runs.count(bounds) > 1,
    )


def as_rows(result: QuantizeResult, spec: QuantizeSpec, bounds: jax.Array) -> Rows:
    """The operands for the result of a spec from `forms`."""
    rowwise, columnwise, plain, dbias = result
    if dbias is not None and runs.count(bounds) > 1:
        dbias = dbias.reshape(len(bounds), runs.count(bounds), -1).sum(axis=1)
    rows = Rows(dbias=dbias)
    if plain is not None:
        rows = Rows(Operand(plain), Operand(plain, layout=Layout.MN_MAJOR), dbias)
    if rowwise and spec.rowwise:
        rows = rows._replace(rowwise=operands.from_rows(rowwise, spec.rowwise, runs.each(bounds)))
    if columnwise and spec.columnwise:
        rows = rows._replace(columnwise=operands.from_tiles(columnwise, spec.columnwise))
    return rows


def can_join(
    layer: Layer, weights: Projection, forward: tuple[Operand, ...], rows: int, training: bool
) -> bool:
    """Whether (gate, up) can act as one joined weight without any change to a block of scales."""
    if len(weights) != 2 or meshes.is_partitioned(weights):
        return False
    gate, up = forward
    types = [
        jax.tree.map(lambda x: x.dtype, (w, w_.master))
        for w, w_ in zip(forward, weights, strict=True)
    ]
    columns = gate.data.shape[2 if gate.layout is Layout.MN_MAJOR else 1]
    blockwise = gate.block == (TILE, TILE) and gate.group_scale is None
    return (
        types[0] == types[1]
        and (blockwise or (gate.is_plain and not (layer.formats and layer.formats.forward)))
        and (layer.formats is None or layer.formats.has_local_scales)
        and columns % TILE == 0
        and rows > _DECODE_ROWS * len(up.data)
        and not (training and (weights[0].frozen or weights[1].frozen))
    )


def dgrad_spec(layer: Layer, wanted: Any, options: GemmSpec) -> ProjectionSpec:
    """The spec of a projection's dgrad. For `wanted`, see `parameter_gradients`."""
    frozen = tuple(w.frozen for w in wanted)
    return ProjectionSpec(options, layer.formats, frozen, dgrad=True, shards=layer.shards)


def dgrad(
    gradients: tuple[Rows, ...],
    weights: tuple[Operand, ...],
    bounds: jax.Array,
    spec: ProjectionSpec,
    like: Any,
) -> jax.Array:
    """The gradient of an up projection's input. One gradient for two weights is a joined one."""
    rowwise = tuple(dy.rowwise for dy in gradients if dy.rowwise is not None)
    inputs = ProjectionInputs(rowwise[0], weights, bounds, (None,) * len(weights))
    spec = spec._replace(joined=len(weights) > len(rowwise))
    with jax.named_scope("dgrad"):
        if len(rowwise) == 2:
            return ops.sum_of_dgrads(rowwise, inputs, spec, like)
        return ops.project(inputs, spec, like).products[0]


def parameter_gradients(
    layer: Layer,
    x: Operand | None,
    gradients: tuple[Rows, ...],
    bounds: jax.Array,
    wanted: Any,
    models: tuple[jax.Array | None, ...],
) -> Projection:
    """The gradients of a projection's weights and biases.

    `wanted` is the projection with each gradient's type, or None, in place of its array.
    """
    types = [w.master for w in wanted]
    dbiases = [dy.dbias for dy in gradients]

    def gemm(like: Any) -> ops.Gemm:
        options = {"unreduced": like.sharding.spec.unreduced, "shards": layer.shards}
        options["transposed"] = wanted[0].transposed
        return ops.Gemm(ops.Mode.WGRAD, GemmSpec(like.dtype), layer.formats, **options)

    def wgrad(dy: Rows, like: Any, model: jax.Array | None) -> jax.Array | None:
        if like is None or x is None or dy.columnwise is None:
            return None
        return gemm(like)(x, dy.columnwise, bounds, model=model, like=like)

    with jax.named_scope("wgrad"):
        if len(gradients) == len(wanted):
            dws = list(map(wgrad, gradients, types, models))
        else:
            (joined,), like, dws = gradients, types[0] or types[1], [None, None]
            if like is not None and x is not None and joined.columnwise is not None:
                dws = list(
                    ops.wgrad_of_halves(gemm(like), GemmInputs(x, joined.columnwise, bounds))
                )
            dbiases = (
                [None, None] if joined.dbias is None else [*jax.numpy.split(joined.dbias, 2, 1)]
            )

    def fitted(array: jax.Array | None, like: Any) -> jax.Array | None:
        return (
            None
            if like is None or array is None
            else meshes.shard_like(array.astype(like.dtype), like)
        )

    return tuple(
        dataclasses.replace(w, master=fitted(dw, w.master), bias=fitted(dbias, w.bias))
        for w, dw, dbias in zip(wanted, dws, dbiases, strict=True)
    )
