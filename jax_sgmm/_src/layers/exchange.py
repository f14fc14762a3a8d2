"""How tokens travel to the devices of their experts, and how the results return.

Sending and collecting are each other's transposes, so `dy` is sent and `dx` is collected.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_sgmm._src import ops
from jax_sgmm._src.core import collectives, meshes, operands
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128, MXFP8, TrainingFormats
from jax_sgmm._src.core.routes import Routes, at_choices
from jax_sgmm._src.core.specs import QuantizeInputs, QuantizeSpec


class Exchange(NamedTuple):
    """An all-gather of the tokens, and then an all-to-all of the rows that `slots` pick."""

    gathered: Axes = ()
    routed: Axes = ()
    format: Format | None = None  # in which tokens travel, if not as they are


def wire_format(formats: TrainingFormats | None) -> Format | None:
    """The format in which tokens can travel at no loss to any of the three GEMMs.

    With scales that are powers of two, quantizing it again columnwise rounds only tiny elements.
    """
    if not (formats and formats.forward and formats.dgrad and formats.wgrad):
        return None
    used = {formats.forward.a, formats.dgrad.a, *formats.wgrad}
    return used.pop() if used in ({BLOCKWISE_1X128}, {MXFP8}) else None


def send(exchange: Exchange, x: jax.Array, slots: Routes | None) -> jax.Array | Operand:
    """What this device receives of the tokens of all devices."""

    def move(array: jax.Array) -> jax.Array:
        array = collectives.all_gather(array, exchange.gathered, like=array)
        if slots is None:
            return array
        return collectives.all_to_all(meshes.take(array, slots.token_of_row), exchange.routed)

    if exchange.format is None:
        return move(x)
    parts = ops.quantize(QuantizeInputs(x[None]), QuantizeSpec(exchange.format)).rowwise
    assert parts is not None
    moved = jax.tree.map(lambda stack: move(stack[0]), parts)
    return operands.from_rows(moved, exchange.format, None)


def collect(exchange: Exchange, results: jax.Array, slots: Routes | None) -> jax.Array:
    """For each of this device's tokens, the sum of its partial `results` on all devices."""
    if slots is not None:
        returned = collectives.all_to_all(results, exchange.routed)
        results = ops.combine(returned, slots, None, results.dtype)
    return collectives.sum_scatter(results, exchange.gathered)


def fill_slots(
    by_device: Routes, bounds: jax.Array, per_device: int, index: jax.Array | int
) -> tuple[Routes, jax.Array]:
    """Round `index` of choices that are sorted by device: the slots, and which are filled.

    Each device has `per_device` slots in a row, which are the rows of the routes returned.
    """
    starts, ends = bounds[:, 0] + index * per_device, bounds[:, 1]
    rows = starts[:, None] + jnp.arange(per_device, dtype=jnp.int32)
    filled = (rows < ends[:, None]).ravel()
    choices = meshes.take(by_device.choice_of_row, jnp.where(filled, rows.ravel(), 0))
    row = by_device.row_of_choice
    device = jnp.searchsorted(ends[:-1], row, side="right", method="compare_all").astype(jnp.int32)
    place = row - at_choices(starts, device)
    has_slot = (row >= 0) & (place >= 0) & (place < per_device)
    slot = jnp.where(has_slot, device * per_device + place, -1)
    return Routes(slot, choices, choices // by_device.per_token), filled


def send_choices(
    exchange: Exchange, per_choice: jax.Array, slots: Routes, filled: jax.Array, empty: int
) -> jax.Array:
    """The entries of `per_choice [T, k]` for the rows that this device receives, as `[rows, 1]`."""
    taken = jnp.where(filled, meshes.take(per_choice.ravel(), slots.choice_of_row), empty)
    return collectives.all_to_all(taken, exchange.routed)[:, None]
