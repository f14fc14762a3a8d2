"""The static options of a router, and the scores that it gives to logits."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_sgmm._src.core.formats import F32

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]

LARGEST = float(jnp.finfo(F32).max)

# Below this, softplus(x) equals exp(x) in float32.
_SOFTPLUS_TAIL = -20.0


class RouterSpec(NamedTuple):
    """The checked options of `route`. `groups` and `top_groups` are both None or both given."""

    k: int
    scoring: Scoring
    groups: int | None
    top_groups: int | None
    group_best: int  # with groups, at most the size of one
    normalize: bool
    scale: float
    shared: int  # every token also gets this many ids after the last expert's, with gates of 1


class LoadSums(NamedTuple):
    """What the balance loss and its derivative need of a routing.

    A token is live if one of its ids names an expert, and one of its logits is above minus
    infinity. Its share of an expert is `exp(log_score - largest) * inverse`.
    """

    counts: jax.Array  # int32 [E]: how often live tokens chose each expert
    shares: jax.Array  # float32 [E]: the sum of their shares
    live_tokens: jax.Array  # int32 []
    largest: jax.Array  # float32 [...], with no derivative; 0 for a token that is not live
    inverse: jax.Array  # float32 [...]; likewise 0
    slopes: jax.Array  # float32 [E]: the result of `loss_slopes`
    loss: jax.Array  # float32 []: the sum of `slopes * shares`


def loss_slopes(counts: jax.Array, live_tokens: jax.Array) -> jax.Array:
    """What each expert's sum of shares is multiplied by in the balance loss."""
    load = counts.astype(F32)
    pairs = jnp.maximum(load.sum() * live_tokens.astype(F32), 1)  # of a choice and a token
    return load * (len(counts) / pairs)


def with_shared_choices(
    ids: jax.Array, gates: jax.Array, shared_gates: jax.Array, shared_ids: range
) -> tuple[jax.Array, jax.Array]:
    """Each token's choices, followed by `shared_ids` with its gate in `shared_gates [..., 1]`."""
    return (
        jnp.concatenate([ids, *(jnp.full_like(ids[..., :1], i) for i in shared_ids)], axis=-1),
        jnp.concatenate([gates, *[shared_gates] * len(shared_ids)], axis=-1),
    )


def widen(logits: jax.Array) -> jax.Array:
    """The logits in float32, without plus infinity, of which softmax would make NaN."""
    wide = logits.astype(F32)
    return jnp.where(jnp.isposinf(wide), LARGEST, wide)


def has_scores(logits: jax.Array) -> jax.Array:
    """`[..., 1]`: whether some expert is not masked by a logit of minus infinity."""
    return ~jnp.isneginf(logits).all(axis=-1, keepdims=True)


def softmax(logits: jax.Array) -> jax.Array:
    """Softmax, with a result and a gradient of 0 in place of NaN where every expert is masked."""
    live = has_scores(logits)
    return jnp.where(live, jax.nn.softmax(jnp.where(live, logits, 0)), 0)


def scores(logits: jax.Array, scoring: Scoring) -> jax.Array:
    """Each expert's score, which is 0 for a logit of minus infinity."""
    if scoring == "softmax":
        return softmax(logits)
    if scoring == "sigmoid":
        return jax.nn.sigmoid(logits)
    # The root of a softplus that has underflowed to 0 would have a gradient of NaN.
    in_tail = logits < _SOFTPLUS_TAIL
    tail = jnp.exp(jnp.where(in_tail, logits, 0) / 2)
    return jnp.where(in_tail, tail, jnp.sqrt(jax.nn.softplus(jnp.where(in_tail, 0, logits))))


def log_scores(logits: jax.Array, scoring: Scoring) -> jax.Array:
    """The scores' logarithms up to a constant. Their softmax normalizes with no underflow."""
    if scoring == "softmax":
        return logits
    if scoring == "sigmoid":
        return jax.nn.log_sigmoid(logits)
    in_tail = logits < _SOFTPLUS_TAIL
    return jnp.where(in_tail, logits, jnp.log(jax.nn.softplus(jnp.where(in_tail, 0, logits)))) / 2


def is_expert(ids: jax.Array, experts: int) -> jax.Array:
    """Whether each id names one of the `experts`."""
    return (ids >= 0) & (ids < experts)


def one_hot_choices(ids: jax.Array, count: int) -> list[jax.Array]:
    """A mask `[..., count]` for each of the k choices in `ids [..., k]`."""
    return [jax.nn.one_hot(column, count, dtype=bool) for column in jnp.unstack(ids, axis=-1)]


def take_chosen(values: jax.Array, ids: jax.Array) -> jax.Array:
    """`values [..., E]` at `ids [..., k]`, and 0 for an id that names no expert.

    A gather's transpose would add with atomics. That of k masked sums is a chain of k selects,
    which XLA fuses into one elementwise pass.
    """
    masks = one_hot_choices(ids, values.shape[-1])
    return jnp.stack([jnp.where(mask, values, 0).sum(axis=-1) for mask in masks], axis=-1)
