"""`moe_layer`, the dropless mixture-of-experts layer."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_sgmm import checks, groups, meshes
from jax_sgmm.activations import ClampedSwiGLU
from jax_sgmm.layers import layout, routing
from jax_sgmm.layers.chain import Chain, run_chain
from jax_sgmm.layers.dense import check_mlp, check_tokens, expert_count

_LARGEST_ID = 2**31 - 1


def moe_layer(
    x: ArrayLike,
    expert_ids: Any,
    gates: ArrayLike,
    w_in: Any,
    w_out: Any,
    *,
    b_in: Any = None,
    b_out: Any = None,
    activation: str | ClampedSwiGLU | None = "swiglu",
    recipe: str | None = "blockwise",
    axis_name: Hashable | None = None,
    w_quantized: Any = None,
) -> jax.Array:
    """For each token t, the sum over j of `gates[t, j]` times expert `expert_ids[t, j]` of it.

    No token is dropped. The experts are those of `moe_mlp`, which describes the other arguments.

    Args:
        x: Tokens `[T, H]`, in any order.
        expert_ids: Integers `[T, k]`. An id that names no expert adds nothing.
        gates: Weights `[T, k]`, used as given.
        axis_name: Inside `shard_map`, the mesh axis over which both the tokens and the experts
            are split. Ids then count the experts of all devices.
    """
    formats, tokens = check_tokens(x, recipe)
    chain, stages = check_mlp(
        tokens, (w_in, w_out), (b_in, b_out), w_quantized, activation, formats
    )
    ids = groups.integers("expert_ids", expert_ids)
    checks.check_rank("expert_ids", ids.shape, "[T, k]")
    checks.check_shape("expert_ids", ids.shape, (len(tokens), ids.shape[1]), "for the tokens in x")
    weights = checks.typed_array("gates", gates, checks.FLOATS_AND_DOUBLE)
    checks.check_shape("gates", weights.shape, ids.shape, "like expert_ids")
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    rows = ids.size * _device_count(axis_name)
    checks.check_rank("x, with a row for each choice,", (rows, tokens.shape[1]), "[T * k, H]")
    if not isinstance(ids, jax.Array):
        ids = groups.clip_to_int32(ids, -1, _LARGEST_ID)
    return _moe_layer(chain._replace(define_dead=False), axis_name, tokens, ids, weights, stages)


def _device_count(axis_name: Any) -> int:
    try:
        return 1 if axis_name is None else lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map; call moe_layer "
            "inside one, or leave axis_name out"
        ) from None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _moe_layer(
    chain: Chain, axis_name: Any, x: jax.Array, ids: jax.Array, gates: jax.Array, stages: Any
) -> jax.Array:
    ids, (x, gates) = groups.clip_to_int32(ids, -1, _LARGEST_ID), meshes.untagged((x, gates))
    mesh = meshes.mesh_of((x, stages))
    rows = NamedSharding(mesh, PartitionSpec(meshes.spec_of(x)[0], None))
    if axis_name is not None or mesh.manual_axes:
        # Routing needs all of this shard's tokens, which any remaining Explicit axes may split.
        x, ids, gates = map(meshes.replicate, (x, ids, gates))
        result = _across_devices(chain, meshes.axes_of(axis_name), x, ids, gates, stages)
        return meshes.reshard(result, mesh, rows.spec)
    found = layout.find_layout(x, stages, chain.formats)
    if found is not None:
        on_shard = functools.partial(_mixture, chain, found.experts)
        return layout.run_on_shards(found, on_shard, (x, ids, gates), stages)
    whole = meshes.left_to_partitioner(functools.partial(_mixture, chain, ()), rows)
    return whole(x, ids, gates, stages)


def _across_devices(
    chain: Chain, axes: tuple[str, ...], x: jax.Array, ids: jax.Array, gates: jax.Array, stages: Any
) -> jax.Array:
    """The layer for this device's tokens, through the experts of all devices along `axes`."""
    if not axes:
        return _mixture(chain, axes, x, ids, gates, stages)
    # JAX cannot lower a reduce-scatter beside Explicit axes, and each transposes to the other.
    whole = NamedSharding(meshes.mesh_of((x, stages)), PartitionSpec(None, None))
    gather, scatter = (
        meshes.left_to_partitioner(functools.partial(collective, axis_name=axes, tiled=True), whole)
        for collective in (lax.all_gather, lax.psum_scatter)
    )
    share = _mixture(chain, axes, gather(x), gather(ids), gather(gates), stages)
    return scatter(share).astype(x.dtype)


def _mixture(
    chain: Chain, axes: tuple[str, ...], x: jax.Array, ids: jax.Array, gates: jax.Array, stages: Any
) -> jax.Array:
    """What this device's experts add to each token, unrounded if others along `axes` add more."""
    experts, dtype = (
        expert_count(stages),
        checks.promote(x.dtype, "float32") if axes else x.dtype,
    )
    ids -= layout.first_index(axes, experts)
    x, ids, gates, stages = meshes.vary_together((x, ids, gates, stages))
    if ids.size == 0:
        return jnp.zeros_like(x, dtype, shape=(len(x), stages[-1][0].weight.shape[2]))
    routes, bounds = routing.sort_by_expert(ids, experts)
    rows = run_chain(chain, routing.dispatch(x, routes), stages, bounds)
    return routing.combine(dtype, meshes.replicate(rows), gates, routes)
