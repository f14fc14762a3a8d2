"""The forward and backward pass of a chain of grouped GEMMs with activations between them.

Each array is read by one quantize call, which applies the activation or its derivative, sums the
bias gradient and writes both axes. Buffers inside the chain hold garbage in their dead rows, so
only the primitives may read them.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_sgmm._src import ops
from jax_sgmm._src.container import Quantized, as_operand
from jax_sgmm._src.core import meshes, operands
from jax_sgmm._src.core.activations import Activation, Half
from jax_sgmm._src.core.gradient_guards import constant
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.recipes import TrainingFormats
from jax_sgmm._src.core.specs import GemmSpec, QuantizeInputs, QuantizeSpec
from jax_sgmm._src.layers.stages import Branch, Stage
from jax_sgmm._src.ops import Gemm, Mode
from jax_sgmm._src.ops.quantizer import NOT_DIFFERENTIABLE


class Chain(NamedTuple):
    """The static description of a layer."""

    name: str
    activations: tuple[Activation | None, ...]  # one after each stage
    formats: TrainingFormats | None
    define_dead: bool = True  # False leaves garbage in the dead rows of the result and of dx
    # On a mesh each GEMM quantizes its own shard, since tiles do not add up over shards.
    deferred: bool = False

    @property
    def quantizes_early(self) -> bool:
        return self.formats is not None and not self.deferred


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Weights:
    """The operands of one GEMM, and the arrays that its gradients go to."""

    master: jax.Array | None
    bias: jax.Array | None
    forward: Operand | None = None
    backward: Operand | None = None
    frozen: bool = dataclasses.field(default=False, metadata={"static": True})


class _Wanted(NamedTuple):
    """The types of one GEMM's weight and bias gradients, or None for one that is not needed."""

    dw: Any
    dbias: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Demand:
    """Which gradients the backward pass must give."""

    dtype: np.dtype
    dx: Any
    stages: tuple[tuple[_Wanted, ...], ...]
    tree: Any  # the structure of the weights, which their cotangents must have

    def before(self, stage: int) -> bool:
        """Whether the gradient must pass through `stage` to something earlier."""
        earlier = [kind for branches in self.stages[:stage] for one in branches for kind in one]
        return any(kind is not None for kind in (self.dx, *earlier))

    def no_gradients(self) -> Any:
        """The weights with None for every array."""
        return self.tree.unflatten([None] * self.tree.num_leaves)

    def dw(self, stage: int) -> bool:
        return any(wanted.dw is not None for wanted in self.stages[stage])


class _Tokens(NamedTuple):
    """One array, ready to be contracted along its rows or its columns."""

    rows: Operand | None  # for y and dx
    columns: Operand | None  # for dw
    dbias: jax.Array | None = None


class _Saved(NamedTuple):
    """The residuals of one stage."""

    columns: Operand | None
    weights: tuple[Operand | None, ...]
    preactivations: tuple[jax.Array, ...] | None
    models: tuple[jax.Array | None, ...]  # for the sharding of each dw


def run_chain(
    chain: Chain, x: jax.Array, stages: tuple[Stage, ...], bounds: jax.Array
) -> jax.Array:
    """The layer's result for rows `x`, grouped by `bounds`."""
    weights = tuple(tuple(map(_weights, stage)) for stage in stages)
    chain = chain._replace(deferred=meshes.may_be_split((x, weights)))
    with jax.named_scope(chain.name):
        return _chain(chain, *meshes.vary_together((x, weights, bounds)))


def _weights(branch: Branch) -> _Weights:
    weight, bias, prepared = branch
    if isinstance(weight, Quantized):
        master = None if weight.value is None else weight.value.mT
        return _Weights(master, bias, as_operand(weight), frozen=True)
    if prepared is None:
        return _Weights(weight, bias)
    forward, backward = map(as_operand, lax.stop_gradient(prepared))
    return _Weights(weight, bias, forward, dataclasses.replace(backward, layout=Layout.MN_MAJOR))


def _weight_operands(chain: Chain, weights: _Weights, for_dx: bool) -> tuple[Operand, Any]:
    """The right operands of y and, if asked for, of dx."""
    if weights.forward is not None:
        # A second derivative would not find its way from these operands back to their source.
        forward, _ = constant((weights.forward, weights.master), NOT_DIFFERENTIABLE)
        return forward, (weights.backward or forward) if for_dx else None
    assert weights.master is not None
    if chain.formats is None or chain.deferred:
        plain = Operand(weights.master, layout=Layout.MN_MAJOR)
        return plain, plain if for_dx else None
    spec = QuantizeSpec(chain.formats.dgrad.b if for_dx else None, chain.formats.forward.b)
    result = ops.quantize(QuantizeInputs(weights.master), spec)
    rowwise, columnwise = result.rowwise, result.columnwise
    assert columnwise is not None
    backward = rowwise and operands.from_stack(rowwise, chain.formats.dgrad.b, Layout.MN_MAJOR)
    backward = checkpoint_name(backward, f"{chain.name}_weights")
    return operands.from_stack(columnwise, chain.formats.forward.b), backward


def _prepare(
    chain: Chain,
    inputs: tuple[jax.Array, ...],
    dy: jax.Array | None,
    bounds: jax.Array,
    spec: QuantizeSpec,
    rows: bool,
    columns: bool,
) -> _Tokens:
    """One pass over `inputs`; `spec` has the formats of both axes, whether needed or not."""
    x, up = inputs[0], inputs[1] if len(inputs) == 2 else None
    spec = spec._replace(
        rowwise=spec.rowwise if rows and chain.quantizes_early else None,
        columnwise=spec.columnwise if columns and chain.quantizes_early else None,
        plain=(rows or columns) and spec.activation is not None and not chain.quantizes_early,
        define_dead=False,
    )
    rowwise = columnwise = plain = dbias = None
    if spec.rowwise or spec.columnwise or spec.plain or spec.dbias:
        result = ops.quantize(QuantizeInputs(x, up, dy, bounds), spec)
        rowwise, columnwise = result.rowwise, result.columnwise
        plain, dbias = result.plain, result.dbias
    if chain.quantizes_early:
        return _Tokens(
            rowwise and spec.rowwise and operands.from_rows(rowwise, spec.rowwise, bounds),
            columnwise and spec.columnwise and operands.from_tiles(columnwise, spec.columnwise),
            dbias,
        )
    plain = x if plain is None else plain
    return _Tokens(
        Operand(plain), Operand(plain, layout=Layout.MN_MAJOR) if columns else None, dbias
    )


def _forward(
    chain: Chain, x: jax.Array, stages: Any, bounds: jax.Array, demand: _Demand | None
) -> tuple[jax.Array, list[_Saved]]:
    formats, saved = chain.formats, []
    inputs: tuple[jax.Array, ...] = (x,)
    spec = QuantizeSpec(formats.forward.a, formats.wgrad.a) if formats else QuantizeSpec()
    for index, (stage, activation) in enumerate(zip(stages, chain.activations, strict=True)):
        for_dw, for_dx = (demand.dw(index), demand.before(index)) if demand else (False, False)
        tokens = _prepare(chain, inputs, None, bounds, spec, rows=True, columns=for_dw)
        assert tokens.rows is not None
        is_result = index == len(stages) - 1 and activation is None
        options = GemmSpec(x.dtype, define_dead=is_result and chain.define_dead)
        pairs = [_weight_operands(chain, weights, for_dx) for weights in stage]
        inputs = tuple(
            Gemm(Mode.FORWARD, options, formats, weights.frozen)(
                tokens.rows, w, bounds, bias=weights.bias
            )
            for weights, (w, _) in zip(stage, pairs, strict=True)
        )
        if activation is not None:
            inputs = checkpoint_name(inputs, f"{chain.name}_preactivation")
        columns = checkpoint_name(tokens.columns, f"{chain.name}_{'hidden' if index else 'input'}")
        kept = activation is not None and demand is not None and demand.before(index + 1)
        models = tuple(meshes.sharding_model(weights.master) for weights in stage)
        saved.append(_Saved(columns, tuple(w for _, w in pairs), inputs if kept else None, models))
        spec = spec._replace(activation=activation)
    return _finish(chain, inputs, bounds), saved


def _finish(chain: Chain, inputs: tuple[jax.Array, ...], bounds: jax.Array) -> Any:
    if chain.activations[-1] is None:
        return inputs[0]
    spec = QuantizeSpec(activation=chain.activations[-1], plain=True, define_dead=chain.define_dead)
    up = inputs[1] if len(inputs) == 2 else None
    return ops.quantize(QuantizeInputs(inputs[0], up, bounds=bounds), spec).plain


def _backward_stage(
    chain: Chain, demand: _Demand, index: int, saved: _Saved, bounds: jax.Array, dy: jax.Array
) -> tuple[Any, tuple[_Weights, ...]]:
    """The gradient of the stage's input if it is needed, and those of its weights."""
    formats, activation, for_dx = chain.formats, chain.activations[index], demand.before(index)
    halves: tuple[Half | None, ...] = ("gate", "up") if len(saved.weights) == 2 else (None,)
    inputs, outer = (saved.preactivations, dy) if saved.preactivations else ((dy,), None)
    for_dgrad, for_wgrad = (formats.dgrad.a, formats.wgrad.b) if formats else (None, None)
    terms, gradients = [], []
    branches = (saved.weights, saved.models, demand.stages[index], demand.no_gradients()[index])
    for half, w, model, wanted, blank in zip(halves, *branches, strict=True):
        spec = QuantizeSpec(for_dgrad, for_wgrad, activation, half, dbias=wanted.dbias is not None)
        tokens = _prepare(chain, inputs, outer, bounds, spec, for_dx, wanted.dw is not None)
        dw, dbias = _weight_gradients(chain, saved.columns, tokens, bounds, wanted, model)
        gradients.append(dataclasses.replace(blank, master=dw, bias=dbias))
        if w is not None and tokens.rows is not None:
            options = GemmSpec(demand.dtype, define_dead=index == 0 and chain.define_dead)
            like = demand.dx if index == 0 else None
            gemm = Gemm(Mode.DGRAD, options, formats, blank.frozen)
            terms.append(gemm(tokens.rows, w, bounds, like=like))
    return functools.reduce(operator.add, terms) if terms else None, tuple(gradients)


def _weight_gradients(
    chain: Chain, x: Operand | None, dy: _Tokens, bounds: jax.Array, wanted: _Wanted, model: Any
) -> tuple[Any, Any]:
    dw = dbias = None
    if x is not None and dy.columns is not None:
        gemm = Gemm(
            Mode.WGRAD,
            GemmSpec(wanted.dw.dtype),
            chain.formats,
            unreduced=wanted.dw.sharding.spec.unreduced,
        )
        dw = gemm(x, dy.columns, bounds, model=model, like=wanted.dw)
    if dy.dbias is not None:
        dbias = meshes.shard_like(dy.dbias.astype(wanted.dbias.dtype), wanted.dbias)
    return dw, dbias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chain(chain: Chain, x: jax.Array, stages: Any, bounds: jax.Array) -> jax.Array:
    return _forward(chain, x, stages, bounds, None)[0]


def _chain_forward(chain: Chain, x: Any, stages: Any, bounds: Any) -> tuple[jax.Array, Any]:
    def owed(primal: Any) -> Any:
        wanted = primal is not None and primal.perturbed
        return meshes.gradient_type(jax.typeof(primal.value)) if wanted else None

    demand = _Demand(
        x.value.dtype,
        owed(x),
        tuple(tuple(_Wanted(owed(w.master), owed(w.bias)) for w in stage) for stage in stages),
        jax.tree.structure(custom_vjp_primal_tree_values(stages)),
    )
    x, stages, bounds = custom_vjp_primal_tree_values((x, stages, bounds))
    result, saved = _forward(chain, x, stages, bounds, demand)
    return result, (demand, saved, bounds)


def _chain_backward(chain: Chain, residuals: Any, dy: Any) -> tuple[Any, Any, None]:
    demand, saved, bounds = residuals
    if isinstance(dy, SymbolicZero):
        return None, None, None
    stages = list(demand.no_gradients())
    for index in reversed(range(len(stages))):
        if demand.before(index + 1):
            dy, stages[index] = _backward_stage(chain, demand, index, saved[index], bounds, dy)
    return None if demand.dx is None else dy, tuple(stages), None


_chain.defvjp(_chain_forward, _chain_backward, symbolic_zeros=True)
