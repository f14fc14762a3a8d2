"""A routed layer as one device runs it: the exchange, its own experts, and their rounds."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src import ops
from jax_sgmm._src.core import collectives, meshes
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.parallel import ExchangeName
from jax_sgmm._src.core.routes import Choices
from jax_sgmm._src.layers import exchange
from jax_sgmm._src.layers.exchange import Exchange
from jax_sgmm._src.layers.layout import MeshLayout
from jax_sgmm._src.layers.on_shards import for_shard, with_bias_once
from jax_sgmm._src.layers.projection import Layer, Projection, expert_count
from jax_sgmm._src.layers.rounds import sum_of_rounds
from jax_sgmm._src.layers.routed import on_tokens
from jax_sgmm._src.layers.row_function import RowFunction, activate_live_rows

# A further round makes the host wait, so a call of so few rows has room for all of them.
_FEW_ROWS = 4096
_SMALLEST_FACTOR = 1 / 64  # which bounds the number of rounds

Projections = tuple[Projection, Projection]


class Mixture(NamedTuple):
    """The static description of a routed layer."""

    layer: Layer
    function: RowFunction | None  # in place of the layer's own activation
    exchange: ExchangeName | None
    capacity_factor: float | None


class Tokens(NamedTuple):
    """Tokens and their choices."""

    x: jax.Array
    ids: jax.Array
    gates: jax.Array


def run_experts_on_tokens(
    mixture: Mixture,
    x: jax.Array,
    gates: jax.Array,
    choices: Choices,
    projections: Projections,
    run: Callable[..., jax.Array] = on_tokens,
) -> jax.Array:
    """The experts of `projections`, with `run` for each call of `on_tokens`."""
    (layer, function, *_), (up, down), ids = mixture, projections, choices.ids
    if function is not None:
        halves = [run(layer, x, None, (half,), (), choices) for half in up]
        live = ((ids >= 0) & (ids < expert_count(up))).ravel()
        x, up = activate_live_rows(layer.name, function, halves, live), ()
    return run(layer, x, gates, up, down, choices)


def run_shard(
    mixture: Mixture, layout: MeshLayout, tokens: Tokens, projections: Projections
) -> jax.Array:
    """The complete result for this device's tokens, which may have any leading dimensions."""
    leading = tokens.x.shape[:-1]
    tokens = jax.tree.map(lambda a: a.reshape(math.prod(leading), a.shape[-1]), tokens)
    layer, (up, down) = for_shard(mixture.layer, layout, projections, tokens.x)
    shape = (*leading, down[0].shape[2])
    if tokens.ids.size == 0 or expert_count(up) == 0:
        return jnp.zeros_like(tokens.x, shape=shape)
    exchanged = layout.exchanged(layout.experts + layout.width)
    shared = tuple(axis for axis in layout.experts + layout.width if axis not in exchanged)
    if not set(exchanged) <= set(meshes.mesh_of(tokens).manual_axes):
        y = _over_vmap(mixture._replace(layer=layer), layout, tokens, (up, down))
        return collectives.add_up(y, shared).reshape(shape)
    wire = exchange.wire_format(layer.formats) if exchanged else None
    # The gradient of `b_out` needs `dy` unquantized, as only the token's own device has it.
    b_out = down[0].bias if wire else None
    down = (dataclasses.replace(down[0], bias=None),) if wire else with_bias_once(down, layout)
    gates = upcast(tokens.gates) if exchanged or shared else tokens.gates
    spread = Tokens(
        collectives.spread(tokens.x, shared), tokens.ids, collectives.spread(gates, shared)
    )
    mixture = mixture._replace(layer=layer._replace(exchange=Exchange(exchanged, (), wire)))
    y = collectives.add_up(_exchange_and_run(mixture, layout, spread, (up, down)), shared)
    if b_out is not None:
        b_out = collectives.all_gather(meshes.vary_together(b_out), layout.experts, like=y)
        y = (upcast(y) + _gated_bias(b_out, tokens.ids, gates)).astype(y.dtype)
    return y.reshape(shape)


def _over_vmap(
    mixture: Mixture, layout: MeshLayout, tokens: Tokens, projections: Projections
) -> jax.Array:
    """An exchange over the named axis of a `vmap`, which JAX hides from a custom backward pass."""
    axes, (up, down) = layout.exchanged(layout.experts + layout.width), projections
    tokens = jax.tree.map(lambda a: collectives.all_gather(a, axes, like=a), tokens)
    mixture = mixture._replace(exchange=None, capacity_factor=None)
    projections = up, with_bias_once(down, layout)
    y = _exchange_and_run(mixture, layout._replace(tokens=()), tokens, projections)
    return collectives.sum_scatter(y, axes)


def _gated_bias(bias: jax.Array, ids: jax.Array, gates: jax.Array) -> jax.Array:
    """Each token's weighted sum of its experts' biases, as a GEMM, whose transpose is in order."""
    chosen = ids[:, :, None] == jnp.arange(len(bias), dtype=jnp.int32)[None, None]
    weights = jnp.where(chosen, gates[:, :, None].astype(jnp.float32), 0).sum(axis=1)
    total = jnp.dot(weights, bias.astype(jnp.float32), precision=lax.Precision.HIGHEST)
    return jnp.where(chosen.any(axis=(1, 2))[:, None], total, 0)


def _capacity(mixture: Mixture, layout: MeshLayout, choices: int, senders: int = 1) -> int:
    """For how many of a sender's `choices` a device has room in one round."""
    factor = mixture.capacity_factor
    if factor is None or (factor >= 1 and senders * choices <= _FEW_ROWS):
        return choices
    share = min(max(factor, _SMALLEST_FACTOR) / collectives.device_count(layout.experts), 1)
    return math.ceil(share * choices)


def _exchange_and_run(
    mixture: Mixture, layout: MeshLayout, tokens: Tokens, projections: Projections
) -> jax.Array:
    """The sum over the devices that this one exchanges tokens with."""
    layer, routed, name = mixture.layer, layout.exchanged(layout.experts), mixture.exchange
    count, choices = (
        size * collectives.device_count(layout.exchanged(layout.width))
        for size in (len(tokens.ids), tokens.ids.size)
    )
    senders = collectives.device_count(routed)
    # Between two devices an all-gather sends each token, and an all-to-all each slot.
    if name is None and senders > 1 and _capacity(mixture, layout, choices, senders) < count:
        name = "all_to_all"
    if name == "all_to_all":
        path = layer.exchange._replace(gathered=layout.exchanged(layout.width), routed=routed)
        mixture = mixture._replace(layer=layer._replace(exchange=path))
    x, ids, gates = tokens
    ids, gates = (
        collectives.all_gather(a, mixture.layer.exchange.gathered, like=x) for a in (ids, gates)
    )
    local_ids = ids - collectives.first_index(layout.experts, expert_count(projections[0]))
    x, ids, local_ids, gates, projections = meshes.vary_together(
        (x, ids, local_ids, gates, projections)
    )
    # A function runs on every choice that it is given, so slots must pick this device's.
    is_bounded = _capacity(mixture, layout, ids.size) < ids.size
    if name == "all_to_all" or (mixture.function and is_bounded):
        return _through_slots(mixture, layout, Tokens(x, ids, gates), projections)
    return _through_windows(mixture, layout, Tokens(x, local_ids, gates), projections)


def _in_rounds(
    run_round: Callable, layout: MeshLayout, rows: jax.Array, capacity: int, choices: int
) -> jax.Array:
    """The sum of as many rounds as the device with the most `rows` needs."""
    if capacity == choices:
        return run_round(0)
    axes = dict.fromkeys((*layout.axes, *sorted(collectives.varying_axes(rows))))
    count = ceil_div(lax.pmax(rows, tuple(axes)), capacity)
    return sum_of_rounds(run_round, count, ceil_div(choices, capacity))


def _through_windows(
    mixture: Mixture, layout: MeshLayout, tokens: Tokens, projections: Projections
) -> jax.Array:
    """Each round takes a window of the sorted rows. The ids count this device's experts."""
    x, ids, gates = tokens
    capacity = _capacity(mixture, layout, ids.size)
    is_bounded = capacity < ids.size
    mixture = mixture._replace(
        layer=mixture.layer._replace(window=capacity if is_bounded else None)
    )

    def run_round(index: jax.Array) -> jax.Array:
        choices = Choices(ids, first_row=index * capacity if is_bounded else None)
        return run_experts_on_tokens(mixture, x, gates, choices, projections)

    rows = ((ids >= 0) & (ids < expert_count(projections[0]))).sum(dtype=jnp.int32)
    return _in_rounds(run_round, layout, rows, capacity, ids.size)


def _through_slots(
    mixture: Mixture, layout: MeshLayout, tokens: Tokens, projections: Projections
) -> jax.Array:
    """Each round sends every device a fixed number of rows. The ids count all experts."""
    (x, ids, gates), path, experts = tokens, mixture.layer.exchange, expert_count(projections[0])
    senders = collectives.device_count(path.routed)
    by_device, bounds = ops.sort_by_expert(_receiver(ids, experts, layout, path), senders)
    capacity = _capacity(mixture, layout, ids.size, senders)

    def run_round(index: jax.Array) -> jax.Array:
        slots, filled = exchange.fill_slots(by_device, bounds, capacity, index)
        choices = Choices(exchange.send_choices(path, ids % experts, slots, filled, -1), slots)
        row_gates = exchange.send_choices(path, gates, slots, filled, 0)
        return run_experts_on_tokens(mixture, x, row_gates, choices, projections)

    return _in_rounds(run_round, layout, (bounds[:, 1] - bounds[:, 0]).max(), capacity, ids.size)


def _receiver(ids: jax.Array, experts: int, layout: MeshLayout, path: Exchange) -> jax.Array:
    """Which device of the all-to-all has each choice's expert, or -1 if none of them does."""
    owner, receiver, stride, reached = ids // experts, jnp.zeros_like(ids), 1, ids >= 0
    for axis in reversed(layout.experts):
        owner, position = jnp.divmod(owner, lax.axis_size(axis))
        if axis in path.routed:
            receiver, stride = receiver + stride * position, stride * lax.axis_size(axis)
        else:
            reached &= position == lax.axis_index(axis)
    return jnp.where(reached & (owner == 0), receiver, -1)
