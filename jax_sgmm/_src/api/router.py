"""`route` and `balance_loss`, the router's two halves."""

import numbers
from collections.abc import Hashable
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_sgmm._src import ops
from jax_sgmm._src.core import checks, collectives, groups, meshes
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.router import RouterSpec, Scoring, loss_slopes


class RouteOptions(NamedTuple):
    """The options of `route` that describe a model, as the user gave them."""

    scoring: Scoring
    groups: int | None
    top_groups: int | None
    group_best: int
    normalize: bool | None
    scale: float


def route(
    logits: ArrayLike,
    k: int,
    *,
    scoring: Scoring = "softmax",
    bias: ArrayLike | checks.Box | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_best: int = 2,
    normalize: bool | None = None,
    scale: float = 1.0,
    expert_ids: ArrayLike | Integers | None = None,
    mask: ArrayLike | Integers | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Choose each token's k best experts, and weight them by their scores.

    Args:
        logits: `[..., E]`.
        scoring: What gives the scores, in float32: the logits' softmax, their sigmoid, or the
            square root of their softplus.
        bias: `[E]`, added to the scores for the choice alone. It has no gradient.
        groups: Splits the experts into this many equal groups of neighbours.
        top_groups: Only experts of this many best groups can be chosen.
        group_best: A group is worth the sum of this many of its best biased scores.
        normalize: Whether a token's gates are divided by their sum. None does so when k is above
            1. A lone gate would always be 1, and give the router no gradient.
        scale: A factor for all gates.
        expert_ids: `[..., k]`, an earlier choice to replay with the gates of these logits. An id
            that names no expert becomes -1, with a gate of 0.
        mask: `[...]`. Where it is false or 0, a token gets ids of -1 and gates of 0.

    Returns:
        `(expert_ids, gates)`: int32 and float32 `[..., k]`, best first. Ties go to the lower id.
        An expert whose logit is minus infinity has a gate of 0.

    Example:
        >>> from jax_sgmm import route
        >>> ids, gates = route([[0.0, 3.0, 1.0, 3.0]], 2)
        >>> ids.tolist(), gates.tolist()
        ([[1, 3]], [[0.5, 0.5]])
    """
    options = RouteOptions(scoring, groups, top_groups, group_best, normalize, scale)
    return route_with(logits, k, options, bias, expert_ids, mask)


def route_with(
    logits: ArrayLike,
    k: int,
    options: RouteOptions,
    bias: ArrayLike | checks.Box | None,
    expert_ids: ArrayLike | Integers | None = None,
    mask: ArrayLike | Integers | None = None,
    shared: int = 0,
) -> tuple[jax.Array, jax.Array]:
    """`route`, which also gives every token `shared` ids from E on, with gates of 1."""
    scoring, groups, top_groups, group_best, normalize, scale = options
    logits = _checked_logits(logits, scoring)
    experts, why = logits.shape[-1], f"for logits {logits.shape}"
    k = _checked_count("k", k, experts, "the number of experts")
    grouping = _checked_groups(experts, k, groups, top_groups, group_best)
    if bias is not None:
        bias = checks.typed_array("bias", bias, checks.FLOATS_AND_DOUBLE).astype(F32)
        checks.check_shape("bias", jnp.shape(bias), (experts,), why)
        bias = meshes.replicate(jnp.asarray(bias))
    ids = None if expert_ids is None else _checked_ids(expert_ids, logits, k)
    mask = None if mask is None else _checked_mask(mask, logits)

    # A scale that is an array may be traced, so it cannot be part of the static options.
    is_number = isinstance(scale, numbers.Real)
    normalize = k > 1 if normalize is None else bool(normalize)
    spec = RouterSpec(k, scoring, *grouping, normalize, float(scale) if is_number else 1.0, shared)
    ids, gates = ops.route(logits, (bias, ids, mask), spec)
    if is_number:
        return ids, gates
    is_routed = jax.lax.broadcast_to_rank(jnp.arange(k + shared) < k, gates.ndim)
    return ids, jnp.where(is_routed, scale * gates, gates)


def balance_loss(
    logits: ArrayLike,
    expert_ids: ArrayLike | Integers,
    *,
    scoring: Scoring = "softmax",
    axis_name: Hashable | None = None,
) -> jax.Array:
    """E times the sum over experts of their share of the choices times their mean score.

    Each token's scores are divided by their sum, so the loss is 1 for even routing. A token whose
    ids all name no expert, or whose logits are all minus infinity, is left out.

    Args:
        axis_name: Inside `shard_map`, the axes that both means span.

    Example:
        >>> from jax_sgmm import balance_loss
        >>> float(balance_loss([[0.0, 0.0], [0.0, 0.0]], [[0], [1]]))
        1.0
    """
    return balance(logits, expert_ids, scoring, axis_name)[0]


def balance(
    logits: ArrayLike,
    expert_ids: ArrayLike | Integers,
    scoring: Scoring,
    axis_name: Hashable | None,
) -> tuple[jax.Array, jax.Array]:
    """`balance_loss`, and how often each expert was chosen."""
    logits = _checked_logits(logits, scoring)
    local = ops.load_sums(logits, _checked_ids(expert_ids, logits), scoring)
    axes = meshes.axes_of(tuple(axis_name) if isinstance(axis_name, list) else axis_name)
    if not all(map(collectives.is_bound, axes)):
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map; under jit alone "
            "the means span all devices already, so leave it out"
        )
    sums = meshes.vary_together((local.counts, local.shares, local.live_tokens))
    axes = tuple(axis for axis in axes if axis not in collectives.invariant_axes(axes, sums[0]))
    if not axes:
        return local.loss, local.counts
    counts, shares, live_tokens = lax.psum(sums, axes)
    return (loss_slopes(counts, live_tokens) * shares).sum(), counts


def _checked_logits(logits: ArrayLike, scoring: Scoring) -> jax.Array:
    """The logits, with each token's on one device."""
    if scoring not in get_args(Scoring):
        choices = checks.one_of([repr(name) for name in get_args(Scoring)])
        raise ValueError(f"scoring must be {choices}, but was {scoring!r}")
    array = jnp.asarray(checks.typed_array("logits", logits, checks.FLOATS_AND_DOUBLE))
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"logits must be [..., E] with some experts, but has shape {array.shape}")
    return meshes.shard_rows_like(array, array)


def _checked_ids(
    expert_ids: ArrayLike | Integers, logits: jax.Array, k: int | None = None
) -> jax.Array:
    """Int32 `[..., k]`, split over devices as the tokens are. Without `k`, any k will do."""
    ids, why = groups.integers("expert_ids", expert_ids), f"for logits {logits.shape}"
    if k is None:
        k = ids.shape[-1] if ids.ndim else 1
    else:
        why += f" and k={k}"
    checks.check_shape("expert_ids", ids.shape, (*logits.shape[:-1], k), why)
    if ids.dtype != jnp.int32:
        ids = groups.clip_to_int32(ids, -1, logits.shape[-1])
    return meshes.shard_rows_like(jnp.asarray(ids), logits)


def _checked_mask(mask: ArrayLike | Integers, logits: jax.Array) -> jax.Array:
    """Bool `[...]`, split over devices as the tokens are."""
    array = checks.as_array("mask", mask)
    # A mask of floats may be an additive one, in which 0 means the opposite.
    if array.size and array.dtype.kind not in "biu":
        raise TypeError(
            f"mask must hold bools or integers, but has dtype {array.dtype}; pass one that is "
            "true for the tokens to route"
        )
    checks.check_shape("mask", array.shape, logits.shape[:-1], f"for logits {logits.shape}")
    return meshes.shard_rows_like(jnp.asarray(array, bool)[..., None], logits)[..., 0]


def _checked_count(name: str, count: object, most: int, what: str) -> int:
    value = checks.as_integer(name, count)
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be from 1 to {most}, {what}, but was {count}")
    return value


def _checked_groups(
    experts: int, k: int, count: int | None, kept: int | None, best: int
) -> tuple[int | None, int | None, int]:
    """`groups`, `top_groups` and `group_best`, as `RouterSpec` holds them."""
    if (count is None) != (kept is None):
        raise ValueError("groups and top_groups go together; give both or neither")
    size = experts
    if count is not None:
        count = _checked_count("groups", count, experts, "the number of experts")
        kept = _checked_count("top_groups", kept, count, "the number of groups")
        if experts % count:
            raise ValueError(f"groups must divide the {experts} experts, but was {count}")
        size = experts // count
        _checked_count("k", k, kept * size, "the experts of top_groups")
    # The default of 2 also serves groups of one expert.
    best = _checked_count("group_best", best, max(size, 2), "the experts of a group")
    return count, kept, min(best, size)
