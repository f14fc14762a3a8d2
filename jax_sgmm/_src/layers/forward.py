"""The forward pass of a layer, as its plan says.

    tokens -> send -> sort -> dispatch -> up GEMM -> activation -> down GEMM -> combine -> collect

Rows that arrive sorted need no sort, dispatch or combine. Sending and collecting are for meshes.
"""

from typing import NamedTuple, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_sgmm._src import ops
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.specs import DecodeInputs, DecodeSpec
from jax_sgmm._src.layers import adapters, rows
from jax_sgmm._src.layers.adapters import Adapters
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.layer import Arrays, Projection, Routing
from jax_sgmm._src.layers.plan import ForwardPlan
from jax_sgmm._src.layers.rows import Groups, Rows
from jax_sgmm._src.layers.weights import Operands, operands_of

Value = TypeVar("Value")


class Saved(NamedTuple):
    """What the backward pass takes from the forward pass. The plan says which are present."""

    routing: Routing
    groups: Groups
    tokens: jax.Array | Operand | None  # as they were received
    sorted_rows: Operand | None  # columnwise, for wgrad
    preactivation: tuple[jax.Array, ...]
    hidden_rows: Operand | None  # columnwise, for wgrad
    router_weights: jax.Array | None
    b_out: jax.Array | None  # for the gradient of the router weights
    up_weights: Operands  # for dgrad
    down_weights: Operands
    up_adapters: Adapters
    down_adapters: Adapters
    sharded_like: tuple[jax.Array | None, ...]  # for each weight's gradient, on Auto mesh axes


def decode(call: Call, spec: DecodeSpec, arrays: Arrays, routing: Routing) -> jax.Array:
    """The result of a layer on few tokens, from one fused operation."""
    layer, both = call.layer, arrays.up + arrays.down
    weights, _ = operands_of(call, both, for_dgrad=False)
    ids = routing.ids if routing.ids is None or layer.batch == 1 else routing.ids // layer.batch
    biases = tuple(w.bias for w in both)
    inputs = DecodeInputs(arrays.x, weights, biases, routing.bounds, ids, arrays.router_weights)
    return ops.decode_layer(inputs, spec)


def forward(
    call: Call, plan: ForwardPlan, arrays: Arrays, routing: Routing
) -> tuple[jax.Array, Saved]:
    """The layer's result, and what the backward pass needs."""
    (x, router_weights, up, down), layer, wanted = arrays, call.layer, call.wanted
    groups = rows.sort(layer, arrays.experts, routing)
    up_weights, up_for_dgrad = _weights(call, up, wanted.x is not None, "w_in" in plan.one_copy)
    down_weights, down_for_dgrad = _weights(call, down, wanted.needs_dh, "w_out" in plan.one_copy)

    tokens, x_rows, activated = None, Rows(), None
    up_adapters = down_adapters = Adapters()
    if up:
        tokens = layer.exchange.send(x, routing.slots) if layer.exchange else x
        x_rows = rows.dispatched(tokens, plan.x, groups)
        pair = layer.formats and layer.formats.forward
        a, token_of_row = (
            rows.for_gathering(tokens, groups, pair) if plan.up.gathers else (x_rows.rowwise, None)
        )
        assert a is not None
        biases = tuple(weights.bias for weights in up)
        up_adapters = adapters.forward(call, up, x_rows, groups, is_down=False)
        preactivation, activated = ops.forward_gemm(
            plan.up, a, up_weights, biases, up_adapters.addends, groups.bounds, token_of_row
        )
    else:
        preactivation = (rows.from_choices(x, groups),)
    if down or layer.activation:
        name = "preactivation" if up else "hidden"
        preactivation = checkpoint_name(preactivation, f"{layer.name}_{name}")
    hidden = Rows(activated) if activated else rows.quantized(preactivation, plan.hidden, groups)

    if down:
        assert hidden.rowwise is not None
        down_adapters = adapters.forward(call, down, hidden, groups, is_down=True)
        biases, addends = (down[0].bias,), down_adapters.addends
        (y,), _ = ops.forward_gemm(
            plan.down, hidden.rowwise, down_weights, biases, addends, groups.bounds
        )
        if groups.routes is not None:
            y = ops.combine(y, groups.routes.row_of_choice, router_weights, call.result_dtype)
        y = layer.exchange.collect(y, routing.slots) if layer.exchange else y
    else:
        assert hidden.plain is not None
        y = rows.to_choices(hidden.plain, groups)

    def saved(what: str, value: Value, name: str) -> Value | None:
        if what not in plan.saves:
            return None
        return value if value is x else checkpoint_name(value, f"{layer.name}_{name}")

    return y, Saved(
        routing,
        groups,
        saved("tokens", tokens, "input"),
        saved("sorted rows", x_rows.columnwise, "input"),
        preactivation if "preactivation" in plan.saves else (),
        saved("hidden rows", hidden.columnwise, "hidden"),
        router_weights,
        down[0].bias if wanted.router_weights else None,
        up_for_dgrad,
        down_for_dgrad,
        up_adapters,
        down_adapters,
        tuple(meshes.sharding_hint(weights.master) for weights in up + down),
    )


def _weights(
    call: Call, projection: Projection, has_dgrad: bool, one_copy: bool
) -> tuple[Operands, Operands]:
    """A projection's operands for the forward GEMM, and for any dgrad."""
    if not one_copy:
        return operands_of(call, projection, has_dgrad)
    copy, _ = operands_of(call, projection, for_dgrad=False)
    return (checkpoint_name(copy, f"{call.layer.name}_weights"),) * 2
