"""How tokens travel to the devices of their experts, and how the results return.

Sending and collecting are each other's transposes, so `dy` is sent and `dx` is collected.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src import ops
from jax_sgmm._src.core import collectives, meshes
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128, MXFP8, TrainingFormats
from jax_sgmm._src.core.routes import Routes, at_choices
from jax_sgmm._src.layers.layer import Arrays, Slots


class MeshExchange(NamedTuple):
    """Tokens cross the axes of each hop in turn. Results are added up after each hop back."""

    hops: tuple[Axes, ...]
    format: Format | None = None  # in which tokens travel, if not as they are
    joins_gradients: bool = False  # whether `finish` holds every gradient until all exist

    def send(self, x: jax.Array, slots: Slots) -> jax.Array | Operand:
        """See `Exchange.send`."""

        def move(array: jax.Array) -> jax.Array:
            for axes, buffer in zip(self.hops, slots, strict=True):
                if buffer is None:
                    array = collectives.all_gather(array, axes, like=array)
                else:
                    array = collectives.all_to_all(meshes.take(array, buffer.token_of_row), axes)
            return array

        return jax.tree.map(move, x if self.format is None else ops.quantize_tokens(x, self.format))

    def collect(self, results: jax.Array, slots: Slots) -> jax.Array:
        """See `Exchange.collect`."""
        for axes, buffer in zip(self.hops[::-1], slots[::-1], strict=True):
            if buffer is None:
                results = collectives.sum_scatter(results, axes)
            else:
                returned = collectives.all_to_all(results, axes)
                results = ops.combine(returned, buffer.row_of_choice, None, results.dtype)
        return results

    def finish(self, gradients: Arrays) -> Arrays:
        """See `Exchange.finish`.

        The router weights' gradients return after this, in a small all-to-all. Across nodes XLA
        estimates 5 ms for any all-to-all. Without the barrier it would schedule the wgrads beside
        that small one, and leave nothing to overlap with the return of `dx`.
        """
        return lax.optimization_barrier(gradients) if self.joins_gradients else gradients


def wire_format(formats: TrainingFormats | None) -> Format | None:
    """The format in which tokens can travel at no loss to any of the three GEMMs.

    With scales that are powers of two, quantizing it again columnwise rounds only tiny elements.
    """
    if not (formats and formats.forward and formats.dgrad and formats.wgrad):
        return None
    used = {formats.forward.a, formats.dgrad.a, *formats.wgrad}
    return used.pop() if used in ({BLOCKWISE_1X128}, {MXFP8}) else None


def fill_slots(
    by_device: Routes, bounds: jax.Array, per_device: int, index: jax.Array | int
) -> tuple[Routes, jax.Array]:
    """The send buffer of round `index`, as routes whose rows are its slots, and which are filled.

    `by_device` and `bounds` sort the choices by the device that has their expert. The buffer has
    `per_device` slots for device 0, then as many for device 1, and so on.
    """
    starts, ends = bounds[:, 0] + index * per_device, bounds[:, 1]
    rows = starts[:, None] + jnp.arange(per_device, dtype=jnp.int32)
    filled = (rows < ends[:, None]).ravel()
    choices = meshes.take(by_device.choice_of_row, jnp.where(filled, rows.ravel(), 0))
    row = by_device.row_of_choice
    device = jnp.searchsorted(ends[:-1], row, side="right", method="compare_all").astype(jnp.int32)
    offset = row - at_choices(starts, device)
    has_slot = (row >= 0) & (offset >= 0) & (offset < per_device)
    slot = jnp.where(has_slot, device * per_device + offset, -1)
    return Routes(slot, choices, choices // by_device.per_token), filled


def send_entries(entries: jax.Array, filled: jax.Array, empty: int, axes: Axes) -> jax.Array:
    """The ids or router weights that this device receives, given those of each slot it sends."""
    return collectives.all_to_all(jnp.where(filled[:, None], entries, empty), axes)
