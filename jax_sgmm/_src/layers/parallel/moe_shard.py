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
from jax_sgmm._src.layers.layer import Arrays, Layer, Routing
from jax_sgmm._src.layers.local import Projections, Tokens, on_tokens
from jax_sgmm._src.layers.parallel import exchange
from jax_sgmm._src.layers.parallel.exchange import MeshExchange
from jax_sgmm._src.layers.parallel.layout import MeshLayout
from jax_sgmm._src.layers.parallel.on_shards import for_shard, with_bias_once, with_wide_results
from jax_sgmm._src.layers.parallel.output_bias import add_output_bias
from jax_sgmm._src.layers.parallel.rounds import sum_of_rounds
from jax_sgmm._src.layers.row_function import RowFunction

# A further round makes the host wait. So with at most this many rows, and a capacity factor of at
# least 1, the buffers are sized for the worst case.
_FEW_ROWS = 4096
_SMALLEST_FACTOR = 1 / 64  # which bounds the number of rounds


class Mixture(NamedTuple):
    """The static options of `moe_layer` on a mesh."""

    layer: Layer
    function: RowFunction | None  # in place of the layer's own activation
    exchange: ExchangeName | None
    capacity_factor: float | None


def run_shard(
    mixture: Mixture, layout: MeshLayout, tokens: Tokens, projections: Projections
) -> jax.Array:
    """The complete result for this device's tokens, which may have any leading dimensions."""
    (x, ids, router_weights), dtype = tokens.flattened(), tokens.x.dtype
    layer, (up, down) = for_shard(mixture.layer, layout, projections, x)
    shape = (*tokens.x.shape[:-1], down[0].shape[2])
    if ids.size == 0 or up[0].shape[0] == 0:
        return jnp.zeros_like(x, shape=shape)
    # The devices along these axes each compute a part of a token's result. Along the `exchanged`
    # ones the token has to travel, and along the `shared` ones every device has it.
    splitting = layout.experts + layout.width
    exchanged = layout.exchanged(splitting)
    shared = tuple(axis for axis in splitting if axis not in exchanged)
    if splitting or _capacity(mixture, layout, ids.size) < ids.size:
        layer, x = with_wide_results(layer, x)
    mixture = mixture._replace(layer=layer)
    if not set(exchanged) <= set(meshes.mesh_of(tokens).manual_axes):
        y = _over_vmap(mixture, layout, Tokens(x, ids, router_weights), (up, down))
        return collectives.add_up(y, shared).astype(dtype).reshape(shape)

    wire = exchange.wire_format(layer.formats) if exchanged else None
    # The gradient of `b_out` needs `dy` unquantized, as only the token's own device has it.
    b_out = down[0].bias if wire else None
    down = (dataclasses.replace(down[0], bias=None),) if wire else with_bias_once(down, layout)
    router_weights = upcast(router_weights) if splitting else router_weights
    spread = Tokens(collectives.spread(x, shared), ids, collectives.spread(router_weights, shared))
    y = _exchange_and_run(mixture, layout, MeshExchange(exchanged, (), wire), spread, (up, down))
    y = collectives.add_up(y, shared)
    if b_out is not None:
        b_out = collectives.all_gather(meshes.vary_together(b_out), layout.experts, like=y)
        y = add_output_bias(y, b_out, ids, router_weights)
    return y.astype(dtype).reshape(shape)


def _over_vmap(
    mixture: Mixture, layout: MeshLayout, tokens: Tokens, projections: Projections
) -> jax.Array:
    """An exchange over the named axis of a `vmap`, which JAX hides from a custom backward pass."""
    axes, (up, down) = layout.exchanged(layout.experts + layout.width), projections
    tokens = jax.tree.map(lambda a: collectives.all_gather(a, axes, like=a), tokens)
    mixture = mixture._replace(exchange=None, capacity_factor=None)
    projections = up, with_bias_once(down, layout)
    y = _exchange_and_run(mixture, layout._replace(tokens=()), MeshExchange(), tokens, projections)
    return collectives.sum_scatter(y, axes)


def _capacity(mixture: Mixture, layout: MeshLayout, choices: int, senders: int = 1) -> int:
    """For how many of a sender's `choices` a device has room in one round."""
    factor = mixture.capacity_factor
    if factor is None or (factor >= 1 and senders * choices <= _FEW_ROWS):
        return choices
    share = min(max(factor, _SMALLEST_FACTOR) / collectives.device_count(layout.experts), 1)
    return math.ceil(share * choices)


def _exchange_and_run(
    mixture: Mixture,
    layout: MeshLayout,
    path: MeshExchange,
    tokens: Tokens,
    projections: Projections,
) -> jax.Array:
    """Send the tokens along `path`, run this device's experts, and add up what returns."""
    routed, over_width = layout.exchanged(layout.experts), layout.exchanged(layout.width)
    count, choices = (
        size * collectives.device_count(over_width) for size in (len(tokens.ids), tokens.ids.size)
    )
    senders, name = collectives.device_count(routed), mixture.exchange
    # An all-gather sends each peer all `count` tokens, and an all-to-all sends it one row for each
    # slot. Take whichever sends fewer rows.
    if name is None and senders > 1 and _capacity(mixture, layout, choices, senders) < count:
        name = "all_to_all"
    if name == "all_to_all":
        path = path._replace(gathered=over_width, routed=routed)
    ids, router_weights = (
        collectives.all_gather(array, path.gathered, like=tokens.x) for array in tokens[1:]
    )
    arrays = Arrays(tokens.x, router_weights, *projections)
    local_ids = ids - collectives.first_index(layout.experts, arrays.experts)
    arrays, ids, local_ids = meshes.vary_together((arrays, ids, local_ids))
    # A user's activation runs on one row for each choice, and a window would not shrink that
    # array. So slots first pick out the choices for this device's experts.
    is_bounded = _capacity(mixture, layout, ids.size) < ids.size
    if name == "all_to_all" or (mixture.function and is_bounded):
        return _through_slots(mixture, layout, path, arrays, ids)
    return _through_windows(mixture, layout, path, arrays, local_ids)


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
    mixture: Mixture, layout: MeshLayout, path: MeshExchange, arrays: Arrays, ids: jax.Array
) -> jax.Array:
    """Each round takes a window of the sorted rows. The ids count this device's experts."""
    capacity = _capacity(mixture, layout, ids.size)
    window = capacity if capacity < ids.size else None
    layer = mixture.layer._replace(exchange=path if path.gathered else None, window=window)

    def run_round(index: jax.Array) -> jax.Array:
        routing = Routing(ids=ids, first_row=index * capacity if window else None)
        return on_tokens(layer, mixture.function, arrays, routing)

    rows = ((ids >= 0) & (ids < arrays.experts)).sum(dtype=jnp.int32)
    return _in_rounds(run_round, layout, rows, capacity, ids.size)


def _through_slots(
    mixture: Mixture, layout: MeshLayout, path: MeshExchange, arrays: Arrays, ids: jax.Array
) -> jax.Array:
    """Each round sends every device a fixed number of rows. The ids count all experts."""
    layer, senders = mixture.layer._replace(exchange=path), collectives.device_count(path.routed)
    by_device, bounds = ops.sort_by_expert(_receiver(ids, arrays.experts, layout, path), senders)
    capacity = _capacity(mixture, layout, ids.size, senders)

    def run_round(index: jax.Array) -> jax.Array:
        assert arrays.router_weights is not None
        slots, filled = exchange.fill_slots(by_device, bounds, capacity, index)
        received_ids = exchange.send_choices(path, ids % arrays.experts, slots, filled, -1)
        weights = exchange.send_choices(path, arrays.router_weights, slots, filled, 0)
        routing = Routing(ids=received_ids, slots=slots)
        return on_tokens(layer, mixture.function, arrays._replace(router_weights=weights), routing)

    return _in_rounds(run_round, layout, (bounds[:, 1] - bounds[:, 0]).max(), capacity, ids.size)


def _receiver(ids: jax.Array, experts: int, layout: MeshLayout, path: MeshExchange) -> jax.Array:
    """Which device of the all-to-all has each choice's expert, or -1 if none of them does."""
    owner, receiver, stride, reached = ids // experts, jnp.zeros_like(ids), 1, ids >= 0
    for axis in reversed(layout.experts):
        owner, position = jnp.divmod(owner, lax.axis_size(axis))
        if axis in path.routed:
            receiver, stride = receiver + stride * position, stride * lax.axis_size(axis)
        else:
            reached &= position == lax.axis_index(axis)
    return jnp.where(reached & (owner == 0), receiver, -1)
