"""The backward pass of a layer, as its plan says.

    dy -> send -> dispatch -> down dgrad -> dact -> up dgrad -> combine -> collect -> dx
                      |                      |
                      +-> down wgrad         +-> up wgrad

The down dgrad takes `dy` without the router weights. Its result `dh` is thus the gradient that a
hidden row `h` would get with a weight of 1, and that weight's own gradient is `h . dh`. So no
expert's output has to be saved.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jax_sgmm._src import ops
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.specs import HiddenInputs, HiddenResult, HiddenSpec, LowRank, WgradInputs
from jax_sgmm._src.layers import adapters, rows
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.forward import Saved
from jax_sgmm._src.layers.layer import Arrays, Projection, Weights
from jax_sgmm._src.layers.plan import BackwardPlan, weighs_hidden_rows
from jax_sgmm._src.layers.rows import Groups, Rows


def backward(call: Call, plan: BackwardPlan, saved: Saved, dy: jax.Array) -> Arrays:
    """The gradients that `call` wants, and None for the others."""
    layer, wanted, groups, slots = call.layer, call.wanted, saved.groups, saved.routing.slots
    dy = dy.astype(call.dtype)
    if call.arrays.down:
        received = layer.exchange.send(dy, slots) if layer.exchange else dy
        dpreactivation, drouter_weights, down = _down_backward(call, plan, saved, received)
    else:
        inputs = _hidden_inputs(saved)._replace(dh=rows.from_choices(dy, groups))
        result = ops.hidden_gradient(inputs, _hidden_spec(call, plan), use_kernel=False)
        dpreactivation, drouter_weights, down = _dpreactivation(plan, saved, result), None, ()

    if call.arrays.up:
        dx, up = _up_backward(call, plan, saved, dpreactivation)
    else:
        dx, up = dpreactivation[0].plain, ()
        dx = None if dx is None else rows.to_choices(dx, groups)
    drouter_weights = _as_type(drouter_weights, wanted.router_weights)
    gradients = Arrays(_as_type(dx, wanted.x), drouter_weights, up, down)  # type: ignore[arg-type]
    return layer.exchange.finish(gradients) if layer.exchange else gradients


def _down_backward(
    call: Call, plan: BackwardPlan, saved: Saved, dy: jax.Array | Operand
) -> tuple[tuple[Rows, ...], jax.Array | None, Projection]:
    """From `dy` to the gradients of the preactivation, the router weights and `w_out`."""
    wanted, groups = call.wanted, saved.groups
    passes = dict.fromkeys((plan.dy_for_bias, plan.dy_for_dgrad, plan.dy_for_wgrad))
    dy_rows = {forms: rows.dispatched(dy, forms, groups, saved.router_weights) for forms in passes}
    for_dgrad, for_wgrad = dy_rows[plan.dy_for_dgrad], dy_rows[plan.dy_for_wgrad]
    thin = adapters.thin_gemms(call, groups, is_down=True)
    needs_du = [wanted.needs_dh or wanted.lora_a_out]
    du = adapters.gradients_of_u(thin, saved.down_adapters, [for_dgrad], needs_du, call.dh_dtype)
    addend = saved.down_adapters.dgrad_addend(du)
    result = _dgrad_and_dact(call, plan, saved, dy, for_dgrad, addend)
    dpreactivation, drouter_weights = _dpreactivation(plan, saved, result), result.drouter_weights
    if saved.b_out is not None and drouter_weights is not None:
        assert groups.routes and saved.routing.ids is not None and not isinstance(dy, Operand)
        ids = jnp.where(groups.routes.row_of_choice >= 0, saved.routing.ids // call.layer.batch, -1)
        drouter_weights += dot_with_biases(dy, saved.b_out, ids).astype(drouter_weights.dtype)

    hidden = saved.hidden_rows or rows.finished(result.hidden, plan.hidden, groups).columnwise
    gathers = plan.down_wgrad.gathers
    of_dy, token_of_dy = _for_gathering(dy, groups) if gathers else (for_wgrad.columnwise, None)
    inputs = WgradInputs(hidden, (of_dy,), groups.bounds, token_of_dy=token_of_dy)
    (dw,) = ops.wgrad_gemm(plan.down_wgrad, inputs, (wanted.w_out,), saved.sharded_like[-1:])
    # In each wgrad the thin operand takes the router weights, unless the other one has them.
    u = saved.down_adapters.u
    if weighs_hidden_rows(call):
        u = adapters.weighted(call, u, groups, saved.router_weights)
    else:
        du = adapters.weighted(call, du, groups, saved.router_weights)
    (da,) = adapters.gradients_of_a(thin, hidden, du, [wanted.lora_a_out])
    (db,) = adapters.gradients_of_b(thin, u, [for_wgrad], [wanted.lora_b_out])
    gradient = _gradient_of(
        call.arrays.down[0],
        dw,
        _as_type(dy_rows[plan.dy_for_bias].dbias, wanted.b_out),
        _as_type(da, wanted.lora_a_out),
        _as_type(db, wanted.lora_b_out),
    )
    return dpreactivation, drouter_weights, (gradient,)


def _dgrad_and_dact(
    call: Call,
    plan: BackwardPlan,
    saved: Saved,
    dy: jax.Array | Operand,
    dy_rows: Rows,
    addend: LowRank | None,
) -> HiddenResult:
    step, inputs, spec = plan.down_dgrad, _hidden_inputs(saved), _hidden_spec(call, plan)
    if step.gemms:
        pair = call.layer.formats and call.layer.formats.dgrad
        a, token_of_row = (
            rows.for_gathering(dy, saved.groups, pair) if step.gathers else (dy_rows.rowwise, None)
        )
        assert a is not None
        weights = saved.down_weights
        if plan.dact == "epilogue":
            return ops.dgrad_with_dact(step, a, weights, addend, token_of_row, inputs, spec)
        dh = ops.dgrad_gemm(step, (a,), weights, addend, inputs.bounds, token_of_row)
        inputs = inputs._replace(dh=dh)
    return ops.hidden_gradient(inputs, spec, use_kernel=plan.dact == "hidden_gradient")


def _up_backward(
    call: Call, plan: BackwardPlan, saved: Saved, dpreactivation: tuple[Rows, ...]
) -> tuple[jax.Array | None, Projection]:
    """From the gradient of the preactivation to those of `x` and `w_in`."""
    layer, wanted, groups, up = call.layer, call.wanted, saved.groups, call.arrays.up
    thin = adapters.thin_gemms(call, groups, is_down=False)
    needs_du = [wanted.x or da for da in wanted.lora_a_in]
    du = adapters.gradients_of_u(thin, saved.up_adapters, dpreactivation, needs_du, call.dtype)
    dx = None
    if wanted.x is not None:
        dx = _up_dgrad(call, plan, saved, dpreactivation, saved.up_adapters.dgrad_addend(du))
        # dgrad frees its weights and rows before wgrad writes the layer's largest gradient.
        groups = groups._replace(bounds=meshes.after(dx, groups.bounds))
        dx = layer.exchange.collect(dx, saved.routing.slots) if layer.exchange else dx

    x, token_of_x = saved.sorted_rows, None
    if saved.tokens is not None and plan.up_wgrad.gathers:
        x, token_of_x = _for_gathering(saved.tokens, groups)
    elif saved.tokens is not None:
        x = rows.dispatched(saved.tokens, plan.x, groups).columnwise
    columnwise = tuple(gradient.columnwise for gradient in dpreactivation)
    inputs = WgradInputs(x, columnwise, groups.bounds, token_of_x)
    dws = ops.wgrad_gemm(plan.up_wgrad, inputs, wanted.w_in, saved.sharded_like[: len(up)])
    dbiases = [gradient.dbias for gradient in dpreactivation]
    if len(dbiases) < len(up):  # one array holds gate's columns and then up's
        dbiases = [None, None] if dbiases[0] is None else [*jnp.split(dbiases[0], 2, axis=1)]
    das = adapters.gradients_of_a(thin, x, du, wanted.lora_a_in)
    dbs = adapters.gradients_of_b(thin, saved.up_adapters.u, dpreactivation, wanted.lora_b_in)
    gradients = tuple(
        map(
            _gradient_of,
            up,
            dws,
            map(_as_type, dbiases, wanted.b_in),
            map(_as_type, das, wanted.lora_a_in),
            map(_as_type, dbs, wanted.lora_b_in),
        )
    )
    return dx, gradients


def _up_dgrad(
    call: Call,
    plan: BackwardPlan,
    saved: Saved,
    dpreactivation: tuple[Rows, ...],
    addend: LowRank | None,
) -> jax.Array:
    """The gradient of the tokens that this device received."""
    groups = saved.groups
    rowwise = tuple(gradient.rowwise for gradient in dpreactivation if gradient.rowwise)
    like = call.wanted.x if groups.routes is None else None
    dx = ops.dgrad_gemm(plan.up_dgrad, rowwise, saved.up_weights, addend, groups.bounds, like=like)
    if groups.routes is None:
        return dx
    return ops.combine(dx, groups.routes.row_of_choice, None, dx.dtype)


def dot_with_biases(dy: jax.Array, bias: jax.Array, ids: jax.Array) -> jax.Array:
    """For each choice, its token's `dy` times its expert's bias. An id of -1 gives 0."""
    live = (ids >= 0)[:, :, None]
    dy = jnp.where(live, upcast(dy)[:, None], 0)
    chosen = meshes.take(meshes.replicate(bias), jnp.maximum(ids, 0)).astype(dy.dtype)
    return (dy * jnp.where(live, chosen, 0)).sum(axis=2)


def _for_gathering(tokens: jax.Array | Operand, groups: Groups) -> tuple[Operand, jax.Array]:
    """`rows.for_gathering` for wgrad, which contracts the rows."""
    plain, token_of_row = rows.for_gathering(tokens, groups, None)
    return dataclasses.replace(plain, layout=Layout.MN_MAJOR), token_of_row


def _dpreactivation(plan: BackwardPlan, saved: Saved, result: HiddenResult) -> tuple[Rows, ...]:
    pairs = zip(result.gradients, plan.dpreactivation, strict=True)
    return tuple(rows.finished(gradient, forms, saved.groups) for gradient, forms in pairs)


def _hidden_inputs(saved: Saved) -> HiddenInputs:
    groups = saved.groups
    return HiddenInputs(
        saved.preactivation, None, groups.bounds, groups.routes, saved.router_weights
    )


def _hidden_spec(call: Call, plan: BackwardPlan) -> HiddenSpec:
    return HiddenSpec(
        call.layer.activation,
        tuple(forms.first_pass for forms in plan.dpreactivation),
        plan.hidden.first_pass,
        weigh_hidden=weighs_hidden_rows(call),
        drouter_weights=call.wanted.router_weights is not None,
    )


def _as_type(gradient: jax.Array | None, wanted: ShapedArray | None) -> jax.Array | None:
    if gradient is None or wanted is None:
        return None
    return meshes.shard_like(gradient.astype(wanted.dtype), wanted)


def _gradient_of(
    weights: Weights,
    dw: jax.Array | None,
    dbias: jax.Array | None,
    da: jax.Array | None,
    db: jax.Array | None,
) -> Weights:
    return dataclasses.replace(
        weights, master=dw, bias=dbias, forward=None, dgrad=None, lora_a=da, lora_b=db
    )
