"""The hops that take tokens to their experts: their kinds, their sizes and the rounds they need.

With `experts=("node", "gpu")` and `exchange=("all_to_all", "all_to_all")` there are two:

    hop      a slot holds                                         it goes to
    "node"   a token with all k of its choices                    each node that has one of them
    "gpu"    one choice of a token that has reached this node     the GPU that has its expert

A hop has the same size in every round. Where several can overflow, the rounds run through every
combination of their parts, as nested loops would.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.core import collectives, meshes
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.parallel import ExchangeName, Level
from jax_sgmm._src.layers.parallel.layout import MeshLayout

# A further round makes the host wait. So with at most this many rows, and a capacity factor of at
# least 1, the buffers are sized for the worst case.
_FEW_ROWS = 4096
_SMALLEST_FACTOR = 1 / 64  # which bounds the number of rounds


class Hop(NamedTuple):
    """An all-gather over `axes`, or with a `capacity` an all-to-all."""

    axes: Axes
    capacity: int | None = None  # the slots for each device
    most_rounds: int = 1  # that any routing needs
    per_choice: bool = False  # a slot holds one choice, and not a token with all of its choices
    later: Axes = ()  # the axes of the experts that later hops cross


class Path(NamedTuple):
    """The hops in order, and how many of the sorted rows a device then takes in a round."""

    hops: tuple[Hop, ...]
    window: int | None = None  # None if it takes all that arrive
    most_windows: int = 1

    @property
    def most_rounds(self) -> int:
        return math.prod(hop.most_rounds for hop in self.hops) * self.most_windows


def crosses_vmap(layout: MeshLayout, arrays: object) -> bool:
    """Whether tokens cross the named axis of a `vmap`, in which case all rows take one round."""
    exchanged = layout.exchanged(layout.experts + layout.width)
    return not set(exchanged) <= set(meshes.mesh_of(arrays).manual_axes)


def _capacity(factor: float | None, choices: int, devices: int, senders: int = 1) -> int:
    """For how many of a sender's `choices`, which are for `devices`, each has room in a round."""
    if factor is None or (factor >= 1 and senders * choices <= _FEW_ROWS):
        return choices
    return math.ceil(min(max(factor, _SMALLEST_FACTOR) / devices, 1) * choices)


def plan_path(
    levels: tuple[Level, ...], layout: MeshLayout, ids: jax.Array, has_function: bool = False
) -> Path:
    """The path for a device's tokens, from the shape of their `ids [T, k]`.

    Each level but the last crosses one axis of the experts. The last crosses all that remain, and
    those of the width.
    """
    outer, inner = _split_axes(levels, layout)
    hops: list[Hop] = []
    # A device holds `held` tokens in a round. Over all rounds it could get `reachable` ones.
    (held, k), reachable = ids.shape, len(ids)
    for index, (axis, (name, factor)) in enumerate(zip(outer, levels, strict=False)):
        if axis not in layout.token_axes:
            continue
        senders, later = lax.axis_size(axis), layout.exchanged(layout.experts[index + 1 :])
        devices = collectives.device_count(layout.experts) // collectives.device_count(later)
        capacity = min(_capacity(factor, reachable * k, devices, senders), held)
        if _is_all_to_all(name, senders, capacity, held):
            rounds = _most_rounds(capacity, held, reachable)
            hops.append(Hop((axis,), capacity, rounds, later=later))
            held = capacity
        else:
            hops.append(Hop((axis,)))
        held, reachable = held * senders, reachable * senders

    (name, factor), devices = levels[-1], collectives.device_count(layout.experts)
    routed, gathered = layout.exchanged(inner), layout.exchanged(layout.width)
    senders, copies = collectives.device_count(routed), collectives.device_count(gathered)
    held, reachable = held * copies, reachable * copies
    capacity = min(_capacity(factor, reachable * k, devices, senders), held * k)
    uses_slots = _is_all_to_all(name, senders, capacity, held)
    if not uses_slots:
        routed, gathered = (), routed + gathered
        held, reachable = held * senders, reachable * senders
        capacity = min(_capacity(factor, reachable * k, devices), held * k)
    hops += [Hop(gathered)] if gathered else []
    is_bounded, rounds = capacity < held * k, _most_rounds(capacity, held * k, reachable * k)
    # A user's activation runs on one row for each choice, and a window would not shrink that
    # array. So slots first pick out the choices for this device's experts.
    if uses_slots or (has_function and is_bounded):
        return Path((*hops, Hop(routed, capacity, rounds, per_choice=True)))
    return Path(tuple(hops), capacity if is_bounded else None, rounds)


def _split_axes(levels: tuple[Level, ...], layout: MeshLayout) -> tuple[Axes, Axes]:
    """The axes of the experts that have a level each, and those of the last level."""
    if len(levels) > 1 and len(layout.experts) not in (0, len(levels)):
        raise ValueError(
            f"parallel's exchange has {len(levels)} entries, but the weights' types split the "
            f"experts over {layout.experts}; give one entry for each of those axes"
        )
    return layout.experts[: len(levels) - 1], layout.experts[len(levels) - 1 :]


def _is_all_to_all(name: ExchangeName | None, senders: int, slots: int, tokens: int) -> bool:
    """An all-gather sends each peer all `tokens`, so without a `name` fewer `slots` win."""
    return name == "all_to_all" or (name is None and senders > 1 and slots < tokens)


def _most_rounds(capacity: int, held: int, reachable: int) -> int:
    return 1 if capacity == held else ceil_div(reachable, capacity)


def receivers(hop: Hop, layout: MeshLayout, ids: jax.Array, experts: int) -> jax.Array:
    """To which device of an all-to-all each choice goes, or -1 if it takes no slot there.

    Each device has `experts` of those that `ids [T, k]` count.
    """
    owner, receiver, stride, reached = ids // experts, jnp.zeros_like(ids), 1, ids >= 0
    for axis in reversed(layout.experts):
        owner, position = jnp.divmod(owner, lax.axis_size(axis))
        if axis in hop.axes:
            receiver, stride = receiver + stride * position, stride * lax.axis_size(axis)
        elif axis not in hop.later:
            reached &= position == lax.axis_index(axis)
    receiver = jnp.where(reached & (owner == 0), receiver, -1)
    if hop.per_choice:
        return receiver
    # Of a token's choices for one device, the first takes the slot for all.
    is_earlier = jnp.tri(ids.shape[1], k=-1, dtype=bool)[None]
    is_repeat = ((receiver[:, :, None] == receiver[:, None, :]) & is_earlier).any(axis=2)
    return jnp.where(is_repeat, -1, receiver)


def count_parts(path: Path, layout: MeshLayout, ids: jax.Array, experts: int) -> list[jax.Array]:
    """Into how many parts each hop that can overflow cuts its rows, and last the window.

    All devices agree on the counts, whose product is the number of rounds. A count is of all the
    rows that reach its hop, so it is enough for any part of an earlier one.
    """
    counts, crossed = [], list[Axes]()

    def arrived() -> jax.Array:
        gathered = ids
        for axes in crossed:
            gathered = collectives.all_gather(gathered, axes, like=gathered)
        return gathered

    def parts(rows: jax.Array, capacity: int) -> jax.Array:
        axes = dict.fromkeys((*layout.axes, *sorted(collectives.varying_axes(rows))))
        return jnp.maximum(ceil_div(lax.pmax(rows, tuple(axes)), capacity), 1)

    for hop in path.hops:
        if hop.capacity and hop.most_rounds > 1:
            devices = jnp.arange(collectives.device_count(hop.axes), dtype=jnp.int32)
            goes_to = receivers(hop, layout, arrived(), experts).reshape(1, -1) == devices[:, None]
            counts.append(parts(goes_to.sum(axis=1, dtype=jnp.int32).max(), hop.capacity))
        crossed.append(hop.axes)
    if path.window:
        own = arrived() - collectives.first_index(layout.experts, experts)
        counts.append(parts(((own >= 0) & (own < experts)).sum(dtype=jnp.int32), path.window))
    return counts


def parts_of_round(index: jax.Array | int, counts: list[jax.Array]) -> list[jax.Array | int]:
    """The part of each of `counts` that round `index` serves. A round too many gets no rows."""
    parts = []
    for count in counts[:-1]:
        index, part = divmod(index, count)
        parts.append(part)
    return [*parts, index]
