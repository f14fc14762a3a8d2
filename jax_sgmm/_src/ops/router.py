"""The router and the sums of its balance loss, as fused operations with derivatives.

Each derivative is plain JAX on the operation's own results, so it has derivatives in turn.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.backends import cuda, xla
from jax_sgmm._src.core import meshes, router
from jax_sgmm._src.core.router import LoadSums, RouterSpec, Scoring
from jax_sgmm._src.transforms.fused import fused

Choice = tuple[jax.Array, jax.Array]  # the ids and the router weights
Options = tuple[jax.Array | None, jax.Array | None, jax.Array | None]  # bias, ids to replay, mask


def route(logits: jax.Array, options: Options, spec: RouterSpec) -> Choice:
    """See `xla.route`."""
    if not _suits_kernels(logits):
        return xla.route(logits, *options, spec)
    logits, options = meshes.vary_together((_at_most_32_bits(logits), lax.stop_gradient(options)))
    ids, weights = _route(spec, lax.stop_gradient(logits), options)
    return ids, _with_derivative(spec, weights, logits, ids[..., : spec.k])


def load_sums(logits: jax.Array, ids: jax.Array, scoring: Scoring) -> LoadSums:
    """See `xla.load_sums`."""
    if not _suits_kernels(logits):
        return xla.load_sums(logits, ids, scoring)
    logits, ids = meshes.vary_together((_at_most_32_bits(logits), ids))
    twin, kernels = (functools.partial(b.load_sums, scoring=scoring) for b in (xla, cuda))
    sums = fused("load_sums", twin, kernels, lax.stop_gradient(logits), ids)
    values = sums.shares, sums.inverse, sums.loss
    shares, inverse, loss = _sums_with_derivative(
        scoring, values, sums.largest, sums.slopes, logits
    )
    return sums._replace(shares=shares, inverse=inverse, loss=loss)


def _suits_kernels(logits: jax.Array) -> bool:
    """Past the kernels' limit of experts, XLA runs the definitions on a GPU too."""
    return logits.shape[-1] <= cuda.MOST_ROUTED_EXPERTS and not meshes.is_partitioned(logits)


def _at_most_32_bits(logits: jax.Array) -> jax.Array:
    return logits.astype(jnp.float32) if logits.dtype == jnp.float64 else logits


def _route(spec: RouterSpec, logits: jax.Array, options: Options) -> Choice:
    definition, launch = (functools.partial(backend.route, spec=spec) for backend in (xla, cuda))
    batched = functools.partial(_as_more_tokens, spec)
    return fused("route", definition, launch, logits, *options, batched=batched)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(
    spec: RouterSpec, weights: jax.Array, logits: jax.Array, ids: jax.Array
) -> jax.Array:
    """`weights`, with the derivative that they get when the definition replays the choice."""
    return weights


@_with_derivative.defjvp
def _replayed_jvp(spec: RouterSpec, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (_, logits, ids), (_, logits_dot, _) = primals, tangents
    weights = _with_derivative(spec, *primals)
    # Unlike `any`, this fuses into the elementwise pass.
    live = functools.reduce(jnp.maximum, jnp.unstack(ids, axis=-1))[..., None] >= 0
    values = router.log_scores if spec.normalize else router.scores
    _, values_dot = _jvp_of_live(values, spec.scoring, live, logits, logits_dot)
    chosen_dot = router.take_chosen(values_dot, ids)
    if spec.normalize:  # the derivative of a softmax over the choices
        shares = weights[..., : spec.k] / (spec.scale or 1)
        chosen_dot = shares * (chosen_dot - (shares * chosen_dot).sum(axis=-1, keepdims=True))
    padding = [(0, 0)] * (weights.ndim - 1) + [(0, spec.shared)]
    return weights, jnp.pad(spec.scale * chosen_dot, padding)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sums_with_derivative(
    scoring: Scoring,
    values: tuple[jax.Array, ...],
    largest: jax.Array,
    slopes: jax.Array,
    logits: jax.Array,
) -> tuple[jax.Array, ...]:
    """`shares`, `inverse` and `loss` of a `LoadSums`, with the derivatives of their definition."""
    return values


@_sums_with_derivative.defjvp
def _sums_jvp(scoring: Scoring, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (_, largest, slopes, logits), logits_dot = primals, tangents[-1]
    values = _sums_with_derivative(scoring, *primals)
    inverse = values[1][..., None]
    live = inverse != 0
    log_scores, log_scores_dot = _jvp_of_live(router.log_scores, scoring, live, logits, logits_dot)
    each = jnp.where(live, jnp.exp(log_scores - largest[..., None]), 0) * inverse
    mean_dot = (each * log_scores_dot).sum(axis=-1, keepdims=True)
    shares_dot = (each * (log_scores_dot - mean_dot)).sum(axis=tuple(range(logits.ndim - 1)))
    return values, (shares_dot, (-inverse * mean_dot).squeeze(-1), (slopes * shares_dot).sum())


def _jvp_of_live(
    function: Callable[[jax.Array, Scoring], jax.Array],
    scoring: Scoring,
    live: jax.Array,
    logits: jax.Array,
    logits_dot: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """`function` and its tangent. A token that is not `live` may hold NaN, and gets logits of 0."""

    def of_live(logits: jax.Array) -> jax.Array:
        return function(jnp.where(live, router.widen(logits), 0), scoring)

    values, values_dot = jax.jvp(of_live, (logits,), (logits_dot,))
    return values, values_dot


def _as_more_tokens(
    spec: RouterSpec,
    mapped: tuple,
    logits: jax.Array,
    bias: jax.Array | None,
    *per_token: jax.Array | None,
) -> Choice | None:
    """Under `vmap` the batch is one more leading axis, unless each member has its own bias."""
    if mapped[1] or not mapped[0] or jax.export.is_symbolic_dim(logits.shape[0]):
        return None
    ids, mask = (
        array if array is None or has_batch else lax.broadcast(array, logits.shape[:1])
        for array, has_batch in zip(per_token, mapped[2:], strict=True)
    )
    return _route(spec, logits, (bias, ids, mask))
