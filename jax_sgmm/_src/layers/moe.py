"""A routed layer on whole arrays: the choice between running it on each shard and GEMM by GEMM."""

import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmm._src.core import groups, meshes
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.parallel import Parallel, named_axes
from jax_sgmm._src.core.routes import Choices
from jax_sgmm._src.core.warning import SlowPathWarning
from jax_sgmm._src.layers import layout as layouts
from jax_sgmm._src.layers.layout import MeshLayout
from jax_sgmm._src.layers.moe_shard import (
    Mixture,
    Projections,
    Tokens,
    run_experts_on_tokens,
    run_shard,
)
from jax_sgmm._src.layers.on_shards import run_on_shards
from jax_sgmm._src.layers.projection import Layer, expert_count, projections_of
from jax_sgmm._src.layers.routed import on_tokens
from jax_sgmm._src.layers.row_function import RowFunction
from jax_sgmm._src.layers.stages import Stage
from jax_sgmm._src.transforms.composite import composite
from jax_sgmm._src.transforms.slow_path import warn_in_training

LARGEST_ID = 2**31 - 1

_NO_LAYOUT = (
    "moe_layer does not know how to split this training step, so each device sorts and moves the "
    "rows of all devices. Say how with parallel=jax_sgmm.Parallel(tokens=..., experts=..., ...), "
    "under jax.set_mesh or with its mesh=."
)
_CLOSES_OVER_MESH = (
    "moe_layer's activation closes over an array on Explicit mesh axes, which shard_map cannot do, "
    "so each device sorts and moves the rows of all devices. Call moe_layer with parallel inside "
    "your own shard_map, and pass that array to it."
)

Stages = tuple[Stage, Stage]


def run_moe(
    layer: Layer,
    function: RowFunction | None,
    parallel: Parallel | None,
    tokens: Tokens,
    stages: Stages,
) -> jax.Array:
    """The layer, with its own activation or else `function`, for any leading dimensions."""
    options = parallel or Parallel()
    mixture = Mixture(layer, function, options.exchange, options.capacity_factor)
    if function is None:
        return _jitted(mixture, options, tokens, stages)
    # A cached trace would keep what the function closed over when it was first called.
    run = functools.partial(_run, mixture, options)
    if layouts.named_layout(options, (tokens, stages)).mesh.empty:
        return run(*jax.tree.map(jnp.asarray, (tokens, stages)))
    return jax.jit(run)(tokens, stages)


def _run(mixture: Mixture, parallel: Parallel, tokens: Tokens, stages: Stages) -> jax.Array:
    x, gates = meshes.untagged((tokens.x, tokens.gates))
    # Clipping int32 would only cost a launch.
    is_int32 = tokens.ids.dtype == jnp.int32
    ids = tokens.ids if is_int32 else groups.clip_to_int32(tokens.ids, -1, LARGEST_ID)
    args = Tokens(x, ids, gates), projections_of(stages)
    run = functools.partial(_on_mesh, mixture, parallel)
    if mixture.function is not None or not meshes.is_partitioned(args):
        return run(*args)
    return composite("moe_layer", run, *args, beside_batch=lambda a: functools.partial(run, busy=a))


_jitted = jax.jit(_run, static_argnums=(0, 1))


def _on_mesh(
    mixture: Mixture, parallel: Parallel, tokens: Tokens, projections: Projections, busy: Axes = ()
) -> jax.Array:
    layout = _choose_layout(mixture, parallel, tokens, projections, busy)
    if layout is None:
        return warn_in_training(_gemm_by_gemm(mixture, tokens, projections), _NO_LAYOUT)
    body = functools.partial(run_shard, mixture, layout)
    if layout.manual:
        y = body(jax.tree.map(meshes.replicate, tokens), projections)
        return meshes.shard_rows_like(y, tokens.x)
    if _closes_over_mesh(mixture, tokens, projections):
        warnings.warn(_CLOSES_OVER_MESH, SlowPathWarning, stacklevel=2)
        return _gemm_by_gemm(mixture, tokens, projections)
    y = run_on_shards(mixture.layer, layout, body, tokens, projections)
    return warn_in_training(y, _NO_LAYOUT) if layout.mesh.empty else y


def _choose_layout(
    mixture: Mixture, parallel: Parallel, tokens: Tokens, projections: Projections, busy: Axes
) -> MeshLayout | None:
    """The layout, or None if the layer is better split GEMM by GEMM."""
    layer, x = mixture.layer, tokens.x
    layout, named = layouts.find_layout(parallel, x, projections, busy), named_axes(parallel)
    if layout.manual:
        return layout
    if any(0 in weights.shape[1:] for weights in sum(projections, ())):
        return None  # on Auto axes, a `shard_map` of empty weights crashes jax 0.11
    if layout.width and (mixture.function or not layouts.width_fits(layer, layout, projections)):
        if not any(named.values()):
            return None
        # The types ask for a width that cannot be, so the weights are gathered over those axes.
        layout = layouts.find_layout(parallel, x, projections, busy + layout.width)
    if any(named.values()):
        return layout
    auto = tuple(axis for axis in layout.mesh.auto_axes if axis not in busy)
    if layout.shard_count(auto) == 1 and not layouts.moves_weights(layer, layout, projections[0]):
        return layout
    split = layouts.with_tokens_on_auto_axes(layout, x, busy)
    idle = tuple(axis for axis in auto if axis not in split.token_axes)
    is_cheaper = layouts.weights_are_cheaper(x, tokens.ids.size, projections)
    return split if is_cheaper and split.shard_count(idle) == 1 else None


def _closes_over_mesh(mixture: Mixture, tokens: Tokens, projections: Projections) -> bool:
    if (function := mixture.function) is None:
        return False
    columns = sum(weights.shape[2] for weights in projections[0])
    rows = jax.ShapeDtypeStruct((tokens.ids.size, columns), tokens.x.dtype)
    closed_over = jax.make_jaxpr(lambda rows: function(rows))(rows).consts
    return any(jax.typeof(array).sharding.mesh.explicit_axes for array in closed_over)


def _gemm_by_gemm(mixture: Mixture, tokens: Tokens, projections: Projections) -> jax.Array:
    """Every device routes all the tokens, and the weights stay where they are."""
    x, mesh = tokens.x, meshes.mesh_of((tokens.x, projections))

    def whole(array: jax.Array) -> jax.Array:
        # XLA's partitioner aborts on a gather whose operands are split in different ways.
        array = meshes.replicate(array)
        if mesh.auto_axes:
            array = lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))
        return array.reshape(math.prod(x.shape[:-1]), array.shape[-1])

    def run(layer: Layer, *args: Any) -> jax.Array:
        result = NamedSharding(mesh, PartitionSpec(None, None))
        return meshes.left_to_partitioner(functools.partial(on_tokens, layer), result)(*args)

    flat, shape = jax.tree.map(whole, tokens), (*x.shape[:-1], projections[1][0].shape[2])
    if flat.ids.size == 0 or expert_count(projections[0]) == 0:
        y = jnp.zeros_like(flat.x, shape=shape)
    else:
        y = run_experts_on_tokens(mixture, flat.x, flat.gates, Choices(flat.ids), projections, run)
    return meshes.shard_rows_like(y.reshape(shape), x)
