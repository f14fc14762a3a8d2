"""The experts as one differentiable call, which makes a plan and then follows it."""

import functools
import logging

import jax
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from jax_sgmm._src.core import meshes
from jax_sgmm._src.layers import batch
from jax_sgmm._src.layers.backward import backward
from jax_sgmm._src.layers.call import Call, Wanted, narrowed
from jax_sgmm._src.layers.forward import Saved, decode, forward
from jax_sgmm._src.layers.layer import Arrays, Layer, Routing, hidden_width
from jax_sgmm._src.layers.plan import LayerPlan, plan_layer
from jax_sgmm._src.transforms.composite import composite
from jax_sgmm._src.transforms.slow_path import warn_if_decode_quantizes

_logger = logging.getLogger("jax_sgmm")


@functools.partial(jax.jit, static_argnums=0)
def run_experts(layer: Layer, arrays: Arrays, routing: Routing) -> jax.Array:
    """The layer's result on this device."""
    is_local = not (layer.exchange or layer.window)
    # With no mesh the result's type is plain, so nothing need be traced before it is known whether
    # the call is differentiated.
    has_no_mesh = is_local and not any(layer.shards) and meshes.mesh_of((arrays, routing)).empty
    return composite(
        layer.name,
        functools.partial(_experts, layer),
        *meshes.vary_together((arrays, routing)),
        batched=functools.partial(batch.as_one_call, run_experts, layer) if is_local else None,
        result=_result_type(layer, arrays, routing) if has_no_mesh else None,
    )


def _result_type(layer: Layer, arrays: Arrays, routing: Routing) -> ShapedArray:
    x, ids = arrays.x, routing.ids
    rows = len(x) if ids is None else len(ids) if arrays.down else ids.size
    columns = arrays.down[0].shape[2] if arrays.down else hidden_width(layer, arrays)
    return ShapedArray((rows, columns), x.dtype)


def _plan(layer: Layer, arrays: Arrays, routing: Routing, wanted: Wanted) -> LayerPlan:
    plan = plan_layer(Call.of(layer, arrays, routing, wanted))
    _logger.debug("The plan for %s", plan)
    return plan


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(layer: Layer, arrays: Arrays, routing: Routing) -> jax.Array:
    """A call that is not differentiated."""
    arrays = narrowed(layer, arrays)
    plan = _plan(layer, arrays, routing, Wanted())
    if plan.decode:
        y = decode(plan.call, plan.decode, arrays, routing)
    else:
        assert plan.forward is not None
        y, _ = forward(plan.call, plan.forward, arrays, routing)
    plain = [w.shape for w in arrays.up + arrays.down if w.forward is None]
    return warn_if_decode_quantizes(y, layer.formats, plan.call.rows, plain)


def _wanted(primals: Arrays) -> Wanted:
    """`primals` has a `CustomVJPPrimal` in place of each array."""

    def gradient_type(primal: CustomVJPPrimal) -> ShapedArray | None:
        return meshes.gradient_type(jax.typeof(primal.value)) if primal.perturbed else None

    x, router_weights, up, down = jax.tree.map(gradient_type, primals)
    w_out, b_out = (down[0].master, down[0].bias) if down else (None, None)
    w_in, b_in = tuple(w.master for w in up), tuple(w.bias for w in up)
    factors_in = tuple(w.lora_a for w in up), tuple(w.lora_b for w in up)
    factors_out = (down[0].lora_a, down[0].lora_b) if down else (None, None)
    return Wanted(x, router_weights, w_in, b_in, w_out, b_out, *factors_in, *factors_out)


Residuals = tuple[LayerPlan, Saved] | None


def _experts_forward(
    layer: Layer, primals: Arrays, routing: Routing
) -> tuple[jax.Array, Residuals]:
    wanted, (arrays, routing) = _wanted(primals), custom_vjp_primal_tree_values((primals, routing))
    if not wanted.names:
        return _experts.fun(layer, arrays, routing), None
    arrays = narrowed(layer, arrays)
    plan = _plan(layer, arrays, routing, wanted)
    assert plan.forward is not None
    y, saved = forward(plan.call, plan.forward, arrays, routing)
    return y, (plan, saved)


def _experts_backward(_: Layer, residuals: Residuals, dy: jax.Array) -> tuple[Arrays | None, None]:
    if residuals is None or isinstance(dy, SymbolicZero):
        return None, None
    plan, saved = residuals
    assert plan.backward is not None
    return backward(plan.call, plan.backward, saved, dy), None


_experts.defvjp(_experts_forward, _experts_backward, symbolic_zeros=True)
