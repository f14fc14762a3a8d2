"""The router's choice of experts, their gates, and the sums of the balance loss."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.core import router
from jax_sgmm._src.core.router import LoadSums, RouterSpec, Scoring


def route(
    logits: jax.Array,
    bias: jax.Array | None,
    expert_ids: jax.Array | None,
    mask: jax.Array | None,
    spec: RouterSpec,
) -> tuple[jax.Array, jax.Array]:
    """Int32 ids and float32 gates `[..., k + shared]` for `logits [..., E]` of any float dtype.

    Args:
        bias: Float32 `[E]`, added to the scores for the choice alone.
        expert_ids: Int32 `[..., k]`, used in place of the choice. One that names no expert becomes
            -1, with a gate of 0.
        mask: Bool `[...]`. Where it is false, all ids are -1 and all gates 0.
    """
    wide, experts = router.widen(logits), logits.shape[-1]
    if expert_ids is None:
        ids = _choose(lax.stop_gradient(wide), bias, spec)
    else:
        ids = jnp.where(router.is_expert(expert_ids, experts), expert_ids, -1)
    if mask is not None:
        ids = jnp.where(mask[..., None], ids, -1)
    if mask is not None or expert_ids is not None:
        # A token without experts may hold NaN, which must not reach the gradient.
        wide = jnp.where((ids >= 0).any(axis=-1, keepdims=True), wide, 0)

    values = (router.log_scores if spec.normalize else router.scores)(wide, spec.scoring)
    gates = router.take_chosen(values, ids)
    if spec.normalize:
        gates = router.softmax(jnp.where(ids >= 0, gates, -jnp.inf))
    ones, shared_ids = jnp.ones_like(gates[..., :1]), range(experts, experts + spec.shared)
    return router.with_shared_choices(ids, spec.scale * gates, ones, shared_ids)


def load_sums(logits: jax.Array, ids: jax.Array, scoring: Scoring) -> LoadSums:
    """The sums for `logits [..., E]` of any float dtype and int32 `ids [..., k]`."""
    wide, experts, tokens = router.widen(logits), logits.shape[-1], tuple(range(logits.ndim - 1))
    live = router.is_expert(ids, experts).any(axis=-1, keepdims=True) & router.has_scores(wide)
    log_scores = router.log_scores(jnp.where(live, wide, 0), scoring)
    largest = jnp.where(live, lax.stop_gradient(log_scores).max(axis=-1, keepdims=True), 0)
    powers = jnp.where(live, jnp.exp(log_scores - largest), 0)
    inverse = jnp.where(live, 1 / jnp.where(live, powers.sum(axis=-1, keepdims=True), 1), 0)
    masks = router.one_hot_choices(jnp.where(live, ids, -1), experts)
    times_chosen = functools.reduce(
        jnp.add, (mask.astype(jnp.int32) for mask in masks), jnp.zeros_like(wide, jnp.int32)
    )
    counts, live_tokens = times_chosen.sum(axis=tokens, dtype=jnp.int32), live.sum(dtype=jnp.int32)
    shares, slopes = (powers * inverse).sum(axis=tokens), router.loss_slopes(counts, live_tokens)
    per_token = largest.squeeze(-1), inverse.squeeze(-1)
    return LoadSums(counts, shares, live_tokens, *per_token, slopes, (slopes * shares).sum())


def _choose(logits: jax.Array, bias: jax.Array | None, spec: RouterSpec) -> jax.Array:
    """The ids of the k best experts, best first."""
    if bias is None and spec.groups is None:
        # Logits have the order of their scores, and no ties from underflow.
        return _best(logits, spec.k)
    ranked = router.scores(logits, spec.scoring)
    if bias is not None:
        ranked += lax.broadcast_to_rank(lax.stop_gradient(bias), logits.ndim)
    if spec.groups is not None and spec.top_groups is not None:
        ranked = _within_best_groups(ranked, spec.groups, spec.top_groups, spec.group_best)
    return _best(ranked, spec.k)


def _best(values: jax.Array, count: int) -> jax.Array:
    """The indices of the largest values. Of equal values the first wins."""
    # `top_k` would put 0.0 before -0.0, and a NaN first or last by its sign.
    values = jnp.where(jnp.isnan(values), jnp.nan, jnp.where(values == 0, 0, values))
    return lax.top_k(values, count)[1]


def _within_best_groups(ranked: jax.Array, count: int, kept: int, group_best: int) -> jax.Array:
    """The scores, with minus infinity outside the `kept` best of `count` groups."""
    *leading, experts = ranked.shape
    grouped = ranked.reshape(*leading, count, experts // count)
    worth = lax.top_k(grouped, group_best)[0].sum(axis=-1)
    is_kept = jax.nn.one_hot(_best(worth, kept), count, dtype=bool).any(axis=-2)
    # An expert of a kept group comes before all others, even if its bias is minus infinity.
    grouped = jnp.maximum(grouped, -router.LARGEST)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(ranked.shape)
