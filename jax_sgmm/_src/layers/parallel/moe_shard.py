"""A routed layer as one device runs it: the exchange, its own experts, and their rounds."""

import dataclasses
import functools
import itertools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_sgmm._src import ops
from jax_sgmm._src.core import collectives, meshes
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.parallel import Level
from jax_sgmm._src.core.routes import Routes, at_rows
from jax_sgmm._src.layers.layer import Arrays, Layer, Routing
from jax_sgmm._src.layers.local import Projections, Tokens, on_tokens
from jax_sgmm._src.layers.parallel import exchange, hops
from jax_sgmm._src.layers.parallel.exchange import MeshExchange
from jax_sgmm._src.layers.parallel.hops import Hop
from jax_sgmm._src.layers.parallel.layout import MeshLayout
from jax_sgmm._src.layers.parallel.on_shards import for_shard, with_bias_once, with_wide_results
from jax_sgmm._src.layers.parallel.output_bias import add_output_bias
from jax_sgmm._src.layers.parallel.rounds import sum_of_rounds
from jax_sgmm._src.layers.row_function import RowFunction

Choices = tuple[jax.Array, jax.Array]  # the ids and the router weights


class Mixture(NamedTuple):
    """The static options of `moe_layer` on a mesh."""

    layer: Layer
    function: RowFunction | None  # in place of the layer's own activation
    levels: tuple[Level, ...]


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
    if splitting or hops.plan_path(mixture.levels, layout, ids).most_rounds > 1:
        layer, x = with_wide_results(layer, x)
    mixture = mixture._replace(layer=layer)
    if hops.crosses_vmap(layout, tokens):
        y = _over_vmap(mixture, layout, Tokens(x, ids, router_weights), (up, down))
        return collectives.add_up(y, shared).astype(dtype).reshape(shape)

    wire = exchange.wire_format(layer.formats) if exchanged else None
    # The gradient of `b_out` needs `dy` unquantized, as only the token's own device has it.
    b_out = down[0].bias if wire else None
    down = (dataclasses.replace(down[0], bias=None),) if wire else with_bias_once(down, layout)
    router_weights = upcast(router_weights) if splitting else router_weights
    spread = Tokens(collectives.spread(x, shared), ids, collectives.spread(router_weights, shared))
    y = _exchange_and_run(mixture, layout, wire, spread, (up, down))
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
    mixture = mixture._replace(levels=(Level(None, None),))
    projections = up, with_bias_once(down, layout)
    y = _exchange_and_run(mixture, layout._replace(tokens=()), None, tokens, projections)
    return collectives.sum_scatter(y, axes)


def _exchange_and_run(
    mixture: Mixture,
    layout: MeshLayout,
    wire: Format | None,
    tokens: Tokens,
    projections: Projections,
) -> jax.Array:
    """Send the tokens in the format `wire`, run this device's experts, and add up what returns."""
    path = hops.plan_path(mixture.levels, layout, tokens.ids, mixture.function is not None)
    # The barrier of `MeshExchange.finish` is for all-to-alls. With rounds it delays nothing, since
    # the backward pass then lies in a `cond`, whose results become available together anyway.
    joins = path.most_rounds > 1 and any(hop.capacity for hop in path.hops)
    route = MeshExchange(tuple(hop.axes for hop in path.hops), wire, joins) if path.hops else None
    layer = mixture.layer._replace(exchange=route, window=path.window)
    # Up to the first all-to-all, the choices are the same in every round.
    gathers = list(itertools.takewhile(lambda hop: hop.capacity is None, path.hops))
    rest = path._replace(hops=path.hops[len(gathers) :])
    ids, router_weights = tokens[1:]
    for hop in gathers:
        ids, router_weights = _gathered(hop, (ids, router_weights), like=tokens.x)
    arrays = Arrays(tokens.x, None, *projections)
    arrays, choices = meshes.vary_together((arrays, (ids, router_weights)))
    counts = hops.count_parts(rest, layout, choices[0], arrays.experts)

    def run_round(index: jax.Array | int) -> jax.Array:
        parts = iter(hops.parts_of_round(index, counts))
        received, slots = choices, list[Routes | None]([None] * len(gathers))
        for hop in rest.hops:
            part = next(parts) if hop.most_rounds > 1 else 0
            received, buffer = _cross(hop, layout, received, arrays.experts, part)
            slots.append(buffer)
        ids, router_weights = received
        routing = Routing(
            ids=ids - collectives.first_index(layout.experts, arrays.experts),
            first_row=jnp.int32(next(parts)) * path.window if path.window else None,
            slots=tuple(slots),
        )
        weighted = arrays._replace(router_weights=router_weights)
        return on_tokens(layer, mixture.function, weighted, routing)

    if not counts:
        return run_round(0)
    return sum_of_rounds(run_round, functools.reduce(operator.mul, counts), path.most_rounds)


def _gathered(hop: Hop, choices: Choices, like: jax.Array) -> Choices:
    ids, weights = (collectives.all_gather(array, hop.axes, like=like) for array in choices)
    return ids, weights


def _cross(
    hop: Hop, layout: MeshLayout, choices: Choices, experts: int, part: jax.Array | int
) -> tuple[Choices, Routes | None]:
    """The choices that arrive over `hop`, and the send buffer of an all-to-all's `part`."""
    if hop.capacity is None:
        return _gathered(hop, choices, like=choices[0]), None
    receivers = hops.receivers(hop, layout, choices[0], experts)
    by_device, bounds = ops.sort_by_expert(receivers, collectives.device_count(hop.axes))
    buffer, filled = exchange.fill_slots(by_device, bounds, hop.capacity, part)
    ids, weights = (
        at_rows(array, buffer)[:, None]
        if hop.per_choice
        else meshes.take(array, buffer.token_of_row)
        for array in choices
    )
    ids = exchange.send_entries(ids, filled, -1, hop.axes)
    return (ids, exchange.send_entries(weights, filled, 0, hop.axes)), buffer
