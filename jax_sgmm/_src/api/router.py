"""`route` and `balance_loss`, the router's two halves."""

import numbers
from collections.abc import Hashable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_sgmm._src.core import checks, collectives, groups, meshes
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.groups import Integers

Scoring = Literal["softmax", "sigmoid"]

_LARGEST = float(jnp.finfo(F32).max)


def route(
    logits: ArrayLike,
    k: int,
    *,
    scoring: Scoring = "softmax",
    bias: ArrayLike | checks.Box | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    normalize: bool | None = None,
    scale: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Choose each token's k best experts, and weight them by their scores.

    Args:
        logits: `[..., E]`, whose softmax or sigmoid in float32 gives the scores.
        bias: `[E]`, added to the scores for the choice alone. It has no gradient.
        groups: Splits the experts into this many equal groups of neighbours. A group is worth the
            sum of its two best biased scores.
        top_groups: Only experts of this many best groups can be chosen.
        normalize: Whether a token's gates are divided by their sum. None does so when k is above
            1. A lone gate would always be 1, and give the router no gradient.
        scale: A factor for all gates.

    Returns:
        `(expert_ids, gates)`: int32 and float32 `[..., k]`, best first. An expert whose logit is
        minus infinity has a gate of 0.

    Example:
        >>> from jax_sgmm import route
        >>> ids, gates = route([[0.0, 3.0, 1.0, 3.0]], 2)
        >>> ids.tolist(), gates.tolist()
        ([[1, 3]], [[0.5, 0.5]])
    """
    wide = _checked_logits(logits, scoring)
    experts = wide.shape[-1]
    _check_count("k", k, experts, "the number of experts")
    scores = _softmax(wide) if scoring == "softmax" else jax.nn.sigmoid(wide)
    # Logits have the order of their scores, and no ties from underflow.
    ranked = wide if bias is None and groups is None else scores
    if bias is not None:
        bias = checks.typed_array("bias", bias, checks.FLOATS_AND_DOUBLE).astype(F32)
        checks.check_shape("bias", jnp.shape(bias), (experts,), f"for logits {wide.shape}")
        ranked += lax.broadcast_to_rank(meshes.replicate(jnp.asarray(bias)), wide.ndim)
    ranked = lax.stop_gradient(ranked)
    if groups is not None or top_groups is not None:
        ranked = _within_best_groups(ranked, k, groups, top_groups)
    ids = lax.top_k(ranked, k)[1]
    normalize = k > 1 if normalize is None else normalize
    values = _log_scores(wide, scoring) if normalize else scores
    chosen = jnp.where(_is_choice(ids, experts), values[..., None, :], 0).sum(axis=-1)
    return ids, scale * (_softmax(chosen) if normalize else chosen)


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
    wide, ids = _checked_logits(logits, scoring), groups.integers("expert_ids", expert_ids)
    *leading, experts = wide.shape
    why = f"for logits {wide.shape}"
    checks.check_shape("expert_ids", ids.shape, (*leading, ids.shape[-1] if ids.ndim else 1), why)
    ids = jnp.asarray(groups.clip_to_int32(ids, -1, experts))
    is_choice, tokens = _is_choice(meshes.shard_rows_like(ids, wide), experts), range(len(leading))
    is_choice &= _has_scores(wide)[..., None]
    live = is_choice.any(axis=(-2, -1))[..., None]
    shares = jnp.where(live, jax.nn.softmax(_log_scores(jnp.where(live, wide, 0), scoring)), 0)
    sums = (
        is_choice.sum(axis=(*tokens, -2), dtype=jnp.int32),
        shares.sum(axis=tuple(tokens)),
        live.sum(dtype=jnp.int32),
    )
    axes = meshes.axes_of(tuple(axis_name) if isinstance(axis_name, list) else axis_name)
    if not all(map(collectives.is_bound, axes)):
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map; under jit alone "
            "the means span all devices already, so leave it out"
        )
    sums = meshes.vary_together(sums)
    axes = tuple(axis for axis in axes if axis not in collectives.invariant_axes(axes, sums[0]))
    counts, scores, total = lax.psum(sums, axes) if axes else sums
    load = counts.astype(F32) / jnp.maximum(counts.astype(F32).sum(), 1)
    return experts * (load * scores).sum() / jnp.maximum(total.astype(F32), 1), counts


def _checked_logits(logits: ArrayLike, scoring: Scoring) -> jax.Array:
    """The logits in float32, with each token's on one device."""
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring must be 'softmax' or 'sigmoid', but was {scoring!r}")
    wide = jnp.asarray(checks.typed_array("logits", logits, checks.FLOATS_AND_DOUBLE), F32)
    if wide.ndim == 0 or wide.shape[-1] == 0:
        raise ValueError(f"logits must be [..., E] with some experts, but has shape {wide.shape}")
    # Softmax subtracts the largest logit from all, which gives NaN if that is infinite.
    wide = jnp.where(jnp.isposinf(wide), _LARGEST, wide)
    return meshes.shard_rows_like(wide, wide)


def _check_count(name: str, count: object, most: int, what: str) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} must be a Python or NumPy integer, but was {count!r}")
    if not 1 <= int(count) <= most:
        raise ValueError(f"{name} must be from 1 to {most}, {what}, but was {count}")


def _has_scores(logits: jax.Array) -> jax.Array:
    """`[..., 1]`: whether some expert is not masked by a logit of minus infinity."""
    return ~jnp.isneginf(logits).all(axis=-1, keepdims=True)


def _softmax(logits: jax.Array) -> jax.Array:
    """Softmax, with a result and a gradient of 0 in place of NaN where every expert is masked."""
    has_scores = _has_scores(logits)
    return jnp.where(has_scores, jax.nn.softmax(jnp.where(has_scores, logits, 0)), 0)


def _log_scores(logits: jax.Array, scoring: Scoring) -> jax.Array:
    """The scores' logarithms up to a constant. Their softmax normalizes with no underflow."""
    return logits if scoring == "softmax" else jax.nn.log_sigmoid(logits)


def _is_choice(ids: jax.Array, count: int) -> jax.Array:
    """The one-hot mask `[..., k, count]`. A masked sum, unlike a gather, needs no scatter in AD."""
    return jax.nn.one_hot(ids, count, dtype=bool)


def _within_best_groups(
    ranked: jax.Array, k: int, count: int | None, kept: int | None
) -> jax.Array:
    """The scores, with minus infinity outside the `kept` best of `count` groups."""
    *leading, experts = ranked.shape
    if count is None or kept is None:
        raise ValueError("groups and top_groups go together; give both or neither")
    _check_count("groups", count, experts, "the number of experts")
    _check_count("top_groups", kept, count, "the number of groups")
    if experts % count:
        raise ValueError(f"groups must divide the {experts} experts, but was {count}")
    grouped = ranked.reshape(*leading, count, experts // count)
    _check_count("k", k, kept * grouped.shape[-1], "the experts of top_groups")
    worth = lax.top_k(grouped, min(2, grouped.shape[-1]))[0].sum(axis=-1)
    is_kept = _is_choice(lax.top_k(worth, kept)[1], count).any(axis=-2)
    # An expert of a kept group comes before all others, even if its bias is minus infinity.
    grouped = jnp.maximum(grouped, -_LARGEST)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(ranked.shape)
