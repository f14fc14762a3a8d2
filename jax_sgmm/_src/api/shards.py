"""Checks inside a user's `shard_map`, where an array's type says over which axes it varies.

A type shows neither the order of those axes nor the dimensions that they split. With
`check_vma=False` types say nothing, and these checks pass.
"""

import jax
from jax import lax

from jax_sgmm._src.core import collectives
from jax_sgmm._src.core.parallel import WEIGHT_FIELDS, Parallel, named_axes
from jax_sgmm._src.layers.layer import Projection


def _varying_axes(tree: object) -> set[str]:
    """The axes of several devices over which some array of `tree` varies."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    axes = {axis for array in arrays for axis in collectives.varying_axes(array)}
    return {axis for axis in axes if lax.axis_size(axis) > 1}


def _stacks(weights: Projection) -> list[object]:
    """The weights without their biases."""
    return [w.forward if w.frozen else w.master for w in weights]


def check_shards(parallel: Parallel, tokens: object, weights: Projection) -> None:
    """Refuse shards whose types contradict `parallel`. `tokens` has the ids and gates too."""
    named, of_tokens, of_weights = (
        named_axes(parallel),
        *map(_varying_axes, (tokens, _stacks(weights))),
    )
    for field in WEIGHT_FIELDS:
        for axis in filter(collectives.is_bound, named[field]):
            # The types track an axis if they show its own index to vary.
            if axis in _varying_axes(lax.axis_index(axis)) - of_weights:
                raise ValueError(
                    f"parallel's {field} names the axis {axis!r}, but every device along it has "
                    f"the same weights; split them over {axis!r} in shard_map's in_specs, or "
                    f"leave it out of {field}"
                )
            if field != "fsdp" and axis in of_tokens and axis not in named["tokens"]:
                raise ValueError(
                    f"parallel's {field} names the axis {axis!r}, so the devices along it add up "
                    "their results, but x, expert_ids or gates differ between them; name "
                    f"{axis!r} in parallel's tokens too, or give those devices the same tokens"
                )


def check_joined_weight(
    name: str, up: Projection, width: int, rows: object, parallel: Parallel | None = None
) -> None:
    """Refuse a weight `[gate | up]` that is split along its width, so that shards lack a half.

    `width` is that after the activation. Devices with other weights but the same `rows` (tokens,
    sizes, ids and offset) have such a split, unless `parallel` names that axis.
    """
    if len(up) == 2 or up[0].shape[2] != 2 * width:
        return
    named = sum(named_axes(parallel or Parallel()).values(), ())
    for axis in _varying_axes(_stacks(up)) - _varying_axes(rows) - set(named):
        raise ValueError(
            f"{name} differs between the devices along {axis!r}, which have the same rows. If that "
            f"splits its width, a shard does not hold both halves: pass {name}=(gate, up). If each "
            f"shard is a whole gated weight, say so with jax.lax.pcast(x, {axis!r}, to='varying')"
        )
