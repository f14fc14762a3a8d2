"""The router, as a fused operation with a derivative."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_sgmm._src.backends import cuda, xla
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.router import RouterSpec
from jax_sgmm._src.transforms.fused import fused

Choice = tuple[jax.Array, jax.Array]  # the ids and the router weights
Options = tuple[jax.Array | None, jax.Array | None, jax.Array | None]  # bias, ids to replay, mask


def route(logits: jax.Array, options: Options, spec: RouterSpec) -> Choice:
    """See `xla.route`. Past the kernel's limit of experts, XLA runs that on a GPU too."""
    if logits.shape[-1] > cuda.MOST_ROUTED_EXPERTS or meshes.is_partitioned(logits):
        return xla.route(logits, *options, spec)
    logits = logits.astype(jnp.float32) if logits.dtype == jnp.float64 else logits
    logits, options = meshes.vary_together((logits, lax.stop_gradient(options)))
    ids, weights = _route(spec, lax.stop_gradient(logits), options)
    return ids, _with_derivative(spec, weights, logits, ids[..., : spec.k])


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
    _, logits, ids = primals
    _, tangent = jax.jvp(
        lambda logits: xla.route(logits, None, ids, None, spec)[1], (logits,), (tangents[1],)
    )
    return _with_derivative(spec, *primals), tangent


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
