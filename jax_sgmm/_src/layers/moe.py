"""Routing tokens through a layer of experts, on one device or a mesh."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmm._src.core import checks, groups, meshes
from jax_sgmm._src.layers import layout
from jax_sgmm._src.layers.projection import Layer
from jax_sgmm._src.layers.routed import on_tokens
from jax_sgmm._src.layers.row_function import RowFunction, activate_live_rows
from jax_sgmm._src.layers.stages import Stage, expert_count

LARGEST_ID = 2**31 - 1

Stages = tuple[Stage, Stage]


class Mixture(NamedTuple):
    """The static description of a routed layer."""

    layer: Layer
    function: RowFunction | None  # in place of the layer's own activation
    axis_name: Hashable | None


class Tokens(NamedTuple):
    """Tokens and their choices."""

    x: jax.Array
    ids: jax.Array
    gates: jax.Array


def run_moe(mixture: Mixture, tokens: Tokens, stages: Stages) -> jax.Array:
    """The layer, for any leading dimensions."""
    if mixture.function is None:
        return _jitted_on_leading_axes(mixture, tokens, stages)
    # A cached trace would keep what the function closed over when it was first called.
    return _on_leading_axes(mixture, *jax.tree.map(jnp.asarray, (tokens, stages)))


def _on_leading_axes(mixture: Mixture, tokens: Tokens, stages: Stages) -> jax.Array:
    x, gates = meshes.untagged((tokens.x, tokens.gates))
    tokens = Tokens(x, groups.clip_to_int32(tokens.ids, -1, LARGEST_ID), gates)
    if x.ndim == 2:
        return _on_mesh(mixture, tokens, stages)
    mesh, leading, spec = meshes.mesh_of((x, stages)), x.shape[:-1], meshes.spec_of(x)[:-1]
    # Only the first of the axes that are merged can stay split.
    outermost = PartitionSpec(*spec[:1], *[None] * (x.ndim - len(spec[:1])))

    def flat(array: jax.Array) -> jax.Array:
        return meshes.reshard(array, mesh, outermost).reshape(math.prod(leading), array.shape[-1])

    y = _on_mesh(mixture, jax.tree.map(flat, tokens), stages)
    sharding = NamedSharding(mesh, outermost) if mesh.explicit_axes else None
    y = lax.reshape(y, (*leading, y.shape[1]), out_sharding=sharding)
    return meshes.reshard(y, mesh, PartitionSpec(*spec, None))


_jitted_on_leading_axes = jax.jit(_on_leading_axes, static_argnums=0)


def _on_mesh(mixture: Mixture, tokens: Tokens, stages: Stages) -> jax.Array:
    mesh = meshes.mesh_of((tokens.x, stages))
    rows = NamedSharding(mesh, PartitionSpec(meshes.spec_of(tokens.x)[0], None))
    if mixture.axis_name is not None or mesh.manual_axes:
        # Routing needs all of this shard's tokens, which any remaining Explicit axes may split.
        result = _across_devices(mixture, jax.tree.map(meshes.replicate, tokens), stages)
        return meshes.reshard(result, mesh, rows.spec)
    found = layout.find_layout(tokens.x, stages, mixture.layer.formats)
    if found is not None:
        on_shard = functools.partial(_own_experts, mixture, found.experts)
        return layout.run_on_shards(found, on_shard, tokens, stages)
    whole = functools.partial(_own_experts, mixture, ())
    return meshes.left_to_partitioner(whole, rows)(tokens, stages)


def _across_devices(mixture: Mixture, tokens: Tokens, stages: Stages) -> jax.Array:
    """The layer for this device's tokens, through the experts of all devices on its axis."""
    axes = meshes.axes_of(mixture.axis_name)
    if not axes:
        return _own_experts(mixture, axes, tokens, stages)
    # JAX cannot lower a reduce-scatter beside Explicit axes, and each transposes to the other.
    whole = NamedSharding(meshes.mesh_of((tokens.x, stages)), PartitionSpec(None, None))
    gather, scatter = (
        meshes.left_to_partitioner(functools.partial(collective, axis_name=axes, tiled=True), whole)
        for collective in (lax.all_gather, lax.psum_scatter)
    )
    shares = _own_experts(mixture, axes, jax.tree.map(gather, tokens), stages)
    return scatter(shares).astype(tokens.x.dtype)


def _own_experts(
    mixture: Mixture, axes: tuple[str, ...], tokens: Tokens, stages: Stages
) -> jax.Array:
    """What this device's experts add to each token, unrounded if others along `axes` add more."""
    (layer, function, _), (x, ids, gates) = mixture, tokens
    experts, dtype = expert_count(stages), checks.promote(x.dtype, "float32") if axes else x.dtype
    ids -= layout.first_index(axes, experts)
    x, ids, gates, (up, down) = meshes.vary_together((x, ids, gates, stages))
    if ids.size == 0 or experts == 0:
        return jnp.zeros_like(x, dtype, shape=(len(x), down[0].weight.shape[2]))
    if function is not None:
        halves = [on_tokens(layer, x, None, (branch,), (), ids) for branch in up]
        live = ((ids >= 0) & (ids < experts)).ravel()
        x, up = activate_live_rows(layer.name, function, halves, live), ()
    return on_tokens(layer._replace(out_dtype=dtype), x, gates, up, down, ids)
