"""The forward and backward pass of the experts, with their routing inside.

    tokens -> send -> dispatch -> up projection -> activation -> down projection -> combine
           -> collect

Either projection may be left out. Without routes, the input and the result are sorted rows. With
routes, an up projection takes tokens and a down projection gives tokens. Sending and collecting
are the exchange with other devices, if there is one.

The input and the preactivation are saved, and without gates the hidden rows too. Buffers in between
hold garbage in their dead rows, so only the operations may read them.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_sgmm._src import ops
from jax_sgmm._src.core import meshes, runs
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.formats import ungated_dtype
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.routes import Routes
from jax_sgmm._src.core.specs import (
    DecodeInputs,
    DecodeSpec,
    DispatchInputs,
    GemmSpec,
    HiddenInputs,
    HiddenSpec,
    ProjectionInputs,
    ProjectionSpec,
    QuantizeInputs,
    QuantizeResult,
    QuantizeSpec,
)
from jax_sgmm._src.layers import exchange, projection
from jax_sgmm._src.layers.projection import Layer, Projection, Rows, as_rows, forms


class Arrays(NamedTuple):
    """What a layer can be differentiated with respect to."""

    x: jax.Array
    gates: jax.Array | None  # [T, k], for a down projection with routes
    up: Projection
    down: Projection


class Groups(NamedTuple):
    """Which rows each expert has."""

    bounds: jax.Array  # see `runs`
    routes: Routes | None = None
    ids: jax.Array | None = None  # [T, k], what `routes` sorted
    slots: Routes | None = None  # which tokens an all-to-all sends


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Demand:
    """Which gradients the backward pass must give."""

    tree: Any
    types: tuple[Any, ...]
    dtype: Any  # of the input

    @property
    def wanted(self) -> Any:
        """The `Arrays`, with each gradient's type or None in place of each array."""
        return self.tree.unflatten(self.types)

    @property
    def of_preactivation(self) -> bool:
        return bool(jax.tree.leaves((self.wanted.x, self.wanted.up)))

    @property
    def of_hidden(self) -> bool:
        return self.of_preactivation or self.wanted.gates is not None


class _Saved(NamedTuple):
    """The residuals."""

    tokens: jax.Array | Operand | None  # for wgrad, as they were received
    rows: Operand | None  # or else their sorted rows, columnwise
    preactivation: tuple[jax.Array, ...]
    hidden: Operand | None  # columnwise, for wgrad; or else they are computed again
    gates: jax.Array | None
    b_out: jax.Array | None  # for the gradient of the gates
    dgrad_weights: tuple[tuple[Operand, ...], ...]  # of each projection
    models: tuple[tuple[jax.Array | None, ...], ...]  # for the sharding of each weight's gradient


def run_experts(layer: Layer, arrays: Arrays, groups: Groups) -> jax.Array:
    """The layer's result."""
    layer = layer._replace(deferred=any(layer.shards) or meshes.may_be_split(arrays))
    return _experts(layer, *meshes.vary_together((arrays, groups)))


def _wants(part: str, wanted: Any) -> bool:
    return any(getattr(weights, part) is not None for weights in wanted)


def _sorted(x: Any, groups: Groups, spec: QuantizeSpec, gates: jax.Array | None = None) -> Rows:
    """The forms that `spec` asks for of rows, or with routes of the rows for tokens."""
    bounds = runs.each(groups.bounds)
    if groups.routes is None:
        result = ops.quantize_forms(QuantizeInputs(x, bounds=bounds), spec)
    else:
        result = ops.dispatch(DispatchInputs(x, groups.routes, bounds, gates), spec)
    return as_rows(result, spec, groups.bounds)


def _repeats_tokens(layer: Layer, groups: Groups) -> bool:
    """Whether quantized rows outnumber their tokens, so that each form is best made on its own."""
    return bool(layer.early_formats and groups.routes and groups.routes.per_token > 1)


def _source(layer: Layer, x: jax.Array | Operand, groups: Groups) -> projection.Source:
    """What a GEMM may gather its rows from, in which case XLA drops their dispatch."""
    return (
        (x, groups.routes.token_of_row)
        if groups.routes and _repeats_tokens(layer, groups)
        else None
    )


def _forward(
    layer: Layer, arrays: Arrays, groups: Groups, demand: _Demand | None
) -> tuple[jax.Array, _Saved]:
    (x, gates, up, down), (bounds, routes, *_) = arrays, groups
    for_dx, for_dh = (demand.wanted.x is not None, demand.of_hidden) if demand else (False, False)
    for_dw_up = bool(demand and _wants("master", demand.wanted.up))
    for_dw_down = bool(demand and _wants("master", demand.wanted.down))
    # Saved hidden rows let wgrad free its copy of `dy` before dgrad runs, which lowers the peak.
    # With gates they are computed again anyway, for the gates' gradient.
    saves_hidden = bool(up) and for_dw_down and gates is None
    activates_in_gemm = bool(up and down) and not saves_hidden
    if down:
        keeps = for_dh or (for_dw_down and not saves_hidden)
    else:
        keeps = for_dh and layer.activation is not None
    up_weights = [projection.quantized_weights(layer, w, for_dx) for w in up]
    down_weights = [projection.quantized_weights(layer, w, for_dh) for w in down]
    hidden_forms = forms(layer, bounds, rowwise=True, columnwise=saves_hidden)
    hidden_forms = hidden_forms._replace(activation=layer.activation)

    def multiply(
        layer: Layer, rows: Rows, weights: Projection, pairs: Any, source: Any, **options: Any
    ) -> Any:
        assert rows.rowwise is not None
        operands, biases = tuple(w for w, _ in pairs), tuple(w.bias for w in weights)
        joined = projection.can_join(layer, weights, operands, len(rows.rowwise.data), bool(demand))
        frozen = tuple(w.frozen for w in weights)
        options |= {"formats": layer.formats, "shards": layer.shards}
        spec = ProjectionSpec(frozen=frozen, joined=joined, **options)
        with jax.named_scope("forward"):
            return ops.project(
                ProjectionInputs(rows.rowwise, operands, bounds, biases, source), spec
            )

    saved_tokens = saved_rows = saved_hidden = None
    if up:
        saves_rows = for_dw_up and not _repeats_tokens(layer, groups)
        tokens = exchange.send(layer.exchange, x, groups.slots)
        rows = _sorted(tokens, groups, forms(layer, bounds, rowwise=True, columnwise=saves_rows))
        if saves_rows:
            saved_rows = checkpoint_name(rows.columnwise, f"{layer.name}_input")
        elif for_dw_up:
            saved_tokens = x if tokens is x else checkpoint_name(tokens, f"{layer.name}_input")
        is_result = not down and layer.activation is None
        preactivation, hidden = multiply(
            layer,
            rows,
            up,
            up_weights,
            _source(layer, tokens, groups),
            gemm=GemmSpec(x.dtype, zero_padding=is_result and routes is None),
            hidden=hidden_forms if activates_in_gemm else None,
            keeps_products=keeps or not activates_in_gemm,
        )
    else:
        preactivation = (x,)
    if down or layer.activation:
        preactivation = checkpoint_name(
            preactivation, f"{layer.name}_{'preactivation' if up else 'hidden'}"
        )

    if down:
        if not activates_in_gemm:
            inputs = QuantizeInputs.of(preactivation, runs.each(bounds))
            hidden = ops.quantize_forms(inputs, hidden_forms)
        # A row is rounded before its gate applies, so float16 would not do for it.
        dtype = x.dtype if gates is None else ungated_dtype(x.dtype)
        options = GemmSpec(dtype, zero_padding=routes is None)
        rows = as_rows(hidden, hidden_forms, bounds)
        if saves_hidden:
            saved_hidden = checkpoint_name(rows.columnwise, f"{layer.name}_hidden")
        (y,), _ = multiply(layer.down, rows, down, down_weights, None, gemm=options)
        if routes is not None:
            y = exchange.collect(
                layer.exchange, ops.combine(y, routes, gates, x.dtype), groups.slots
            )
    else:
        spec = QuantizeSpec(activation=layer.activation, plain=True, zero_padding=routes is None)
        y = ops.quantize_forms(QuantizeInputs.of(preactivation, runs.each(bounds)), spec).plain
    return y, _Saved(
        saved_tokens,
        saved_rows,
        preactivation if keeps else (),
        saved_hidden,
        gates,
        down[0].bias if down and demand and demand.wanted.gates is not None else None,
        tuple(tuple(w for _, w in pairs) for pairs in (up_weights, down_weights)),
        tuple(tuple(meshes.sharding_model(w.master) for w in weights) for weights in (up, down)),
    )


def _preactivation_forms(
    layer: Layer, demand: _Demand, saved: _Saved, bounds: jax.Array
) -> tuple[QuantizeSpec, ...]:
    """The forms that are needed of the gradient of each array of the preactivation."""
    x, _, up, _ = demand.wanted
    if not up:
        return (QuantizeSpec(plain=x is not None, zero_padding=False),)
    parts = [(w,) for w in up] if len(saved.preactivation) == 2 else [up]
    return tuple(
        forms(
            layer,
            bounds,
            gradient=True,
            rowwise=x is not None,
            columnwise=_wants("master", part),
            dbias=_wants("bias", part),
        )
        for part in parts
    )


def _sorted_gradient(
    layer: Layer, demand: _Demand, saved: _Saved, groups: Groups, dy: jax.Array | Operand
) -> Rows:
    """The down projection's `dy`: ungated for dgrad, and gated for the bias."""
    down, gates = demand.wanted.down, saved.gates
    needs = {
        "rowwise": demand.of_hidden,
        "columnwise": _wants("master", down),
        "dbias": _wants("bias", down),
    }

    def only(*names: str, gates: jax.Array | None = None) -> Rows:
        spec = forms(layer, groups.bounds, gradient=True, **{name: needs[name] for name in names})
        return _sorted(dy, groups, spec, gates)

    if gates is None:
        return only(*needs)
    if not _gates_hidden(demand):
        return only("columnwise", "dbias", gates=gates)._replace(rowwise=only("rowwise").rowwise)
    dbias = only("dbias", gates=gates).dbias
    if _repeats_tokens(layer, groups):
        return Rows(only("rowwise").rowwise, only("columnwise").columnwise, dbias)
    return only("rowwise", "columnwise")._replace(dbias=dbias)


def _gates_hidden(demand: _Demand) -> bool:
    """Whether wgrad takes its gates with the hidden rows, so that one copy of `dy` serves twice.

    In float16 the gates go with `dy`, which loss scaling keeps in range.
    """
    return bool(demand.dtype != jnp.float16)


def _backward_down(
    layer: Layer,
    demand: _Demand,
    saved: _Saved,
    groups: Groups,
    dy: Any,
    specs: tuple[QuantizeSpec, ...],
) -> tuple[Any, jax.Array | None, Projection]:
    """The gradients of the preactivation, of the gates and of the down projection."""
    wanted, (bounds, routes, *_), gates = demand.wanted, groups, saved.gates
    rows = _sorted_gradient(layer, demand, saved, groups, dy)
    gradients: tuple[QuantizeResult, ...] = ()
    hidden, dgates = saved.hidden, None
    if saved.preactivation:
        recomputes = hidden is None and _wants("master", wanted.down)
        hidden_forms = forms(layer, bounds, columnwise=recomputes)
        inputs = HiddenInputs(saved.preactivation, None, runs.each(bounds), routes, gates)
        spec = HiddenSpec(
            layer.activation, specs, hidden_forms, _gates_hidden(demand), wanted.gates is not None
        )
        if demand.of_hidden:
            assert rows.rowwise is not None
            dtype = demand.dtype if gates is None else ungated_dtype(demand.dtype)
            weights, source = saved.dgrad_weights[1], _source(layer, dy, groups)
            gradients, activated, dgates = ops.dgrad_through_hidden(
                ProjectionInputs(rows.rowwise, weights, bounds, (None,), source),
                projection.dgrad_spec(layer, wanted.down, GemmSpec(dtype, zero_padding=False)),
                inputs,
                spec,
            )
        else:
            gradients, activated, dgates = ops.hidden_gradient(inputs, spec)
        if recomputes:
            hidden = as_rows(activated, hidden_forms, bounds).columnwise
    if dgates is not None:
        if saved.b_out is not None:
            dgates += _bias_share_of_gates(saved.b_out, groups, dy).astype(dgates.dtype)
        dgates = meshes.shard_like(dgates.astype(wanted.gates.dtype), wanted.gates)
    down = projection.parameter_gradients(
        layer, hidden, (rows,), bounds, wanted.down, saved.models[1]
    )
    return gradients, dgates, down


def _bias_share_of_gates(b_out: jax.Array, groups: Groups, dy: jax.Array) -> jax.Array:
    """For each choice, the dot product of its token's `dy` with its expert's bias."""
    assert groups.routes is not None and groups.ids is not None
    live = (groups.routes.row_of_choice >= 0)[:, :, None]
    experts = jnp.clip(groups.ids // runs.count(groups.bounds), 0, len(b_out) - 1)
    dy = jnp.where(live, upcast(dy)[:, None], 0)
    bias = meshes.take(meshes.replicate(b_out), experts).astype(dy.dtype)
    return (dy * jnp.where(live, bias, 0)).sum(axis=2)


def _backward_up(
    layer: Layer, demand: _Demand, saved: _Saved, groups: Groups, gradients: tuple[Rows, ...]
) -> tuple[jax.Array | None, Projection]:
    """The gradients of the input and of the up projection."""
    wanted, (bounds, routes, *_), dx = demand.wanted, groups, None
    x = saved.rows
    if saved.tokens is not None:
        x = _sorted(saved.tokens, groups, forms(layer, bounds, columnwise=True)).columnwise
    up = projection.parameter_gradients(layer, x, gradients, bounds, wanted.up, saved.models[0])
    if wanted.x is not None:
        options = GemmSpec(demand.dtype, zero_padding=routes is None)
        spec = projection.dgrad_spec(layer, wanted.up, options)
        like = wanted.x if routes is None else None
        dx = projection.dgrad(gradients, saved.dgrad_weights[0], bounds, spec, like)
        if routes is not None:
            dx = ops.combine(dx, routes, None, demand.dtype)
            dx = meshes.shard_like(exchange.collect(layer.exchange, dx, groups.slots), wanted.x)
    return dx, up


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(layer: Layer, arrays: Arrays, groups: Groups) -> jax.Array:
    """The result of a call that is not differentiated."""

    def in_stages(arrays: Arrays, groups: Groups) -> jax.Array:
        return _forward(layer, arrays, groups, None)[0]

    inputs = _decode_inputs(layer, arrays, groups)
    if inputs is None:
        return in_stages(arrays, groups)
    forward = layer.formats and layer.formats.forward
    spec = DecodeSpec(layer.activation, forward.a if forward else None)
    return ops.decode_layer(inputs, spec, in_stages, arrays, groups)


def _decode_inputs(layer: Layer, arrays: Arrays, groups: Groups) -> DecodeInputs | None:
    """What one call of the decode kernels would take, if the layer is whole and on one device."""
    (x, gates, up, down), ids = arrays, groups.ids
    if not (up and down) or layer.deferred or layer.window or any(layer.exchange) or groups.slots:
        return None
    weights = tuple(projection.quantized_weights(layer, w, False)[0] for w in up + down)
    biases = tuple(w.bias for w in up + down)
    if ids is None:
        return DecodeInputs(x, weights, biases, runs.merged(groups.bounds), None, None)
    members = runs.count(groups.bounds)
    return DecodeInputs(x, weights, biases, None, ids // members if members > 1 else ids, gates)


def _experts_forward(layer: Layer, arrays: Any, groups: Any) -> tuple[jax.Array, Any]:
    primals, tree = jax.tree.flatten(arrays)
    types = [meshes.gradient_type(jax.typeof(x.value)) if x.perturbed else None for x in primals]
    arrays, groups = custom_vjp_primal_tree_values((arrays, groups))
    demand = _Demand(tree, tuple(types), arrays.x.dtype)
    y, saved = _forward(layer, arrays, groups, demand)
    return y, (demand, saved, groups)


def _experts_backward(layer: Layer, residuals: Any, dy: Any) -> tuple[Arrays | None, None]:
    demand, saved, groups = residuals
    if isinstance(dy, SymbolicZero):
        return None, None
    dy, bounds, (dx, dgates, up, down) = dy.astype(demand.dtype), groups.bounds, demand.wanted
    specs = _preactivation_forms(layer, demand, saved, bounds)
    if down:
        dy = exchange.send(layer.exchange, dy, groups.slots)
        results, dgates, down = _backward_down(layer.down, demand, saved, groups, dy, specs)
    else:
        results = ops.activation_gradients(
            saved.preactivation, dy, runs.each(bounds), layer.activation, specs
        )
    if demand.of_preactivation and up:
        gradients = tuple(as_rows(*pair, bounds) for pair in zip(results, specs, strict=True))
        dx, up = _backward_up(layer, demand, saved, groups, gradients)
    elif demand.of_preactivation:
        dx = meshes.shard_like(results[0].plain, dx)
    return Arrays(dx, dgates, up, down), None


_experts.defvjp(_experts_forward, _experts_backward, symbolic_zeros=True)
