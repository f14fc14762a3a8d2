"""`moe_layer` on a mesh: whole on each shard, or else GEMM by GEMM as XLA splits them."""

import functools
import math
import warnings

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.parallel import Parallel, levels_of, named_axes
from jax_sgmm._src.core.warning import SlowPathWarning
from jax_sgmm._src.layers.experts import run_experts
from jax_sgmm._src.layers.layer import Arrays, Layer, Routing
from jax_sgmm._src.layers.local import Projections, Tokens, on_tokens
from jax_sgmm._src.layers.parallel import layout as layouts
from jax_sgmm._src.layers.parallel.layout import MeshLayout
from jax_sgmm._src.layers.parallel.moe_shard import Mixture, run_shard
from jax_sgmm._src.layers.parallel.on_shards import run_on_shards, with_wide_gradients
from jax_sgmm._src.layers.row_function import RowFunction
from jax_sgmm._src.transforms.composite import composite
from jax_sgmm._src.transforms.slow_path import NO_LAYOUT, warn_in_training

_NO_WIDTH = (
    " Name no width: a function as activation needs whole rows, and a Quantized weight whole"
    " blocks. Weights that are split along their width are then gathered."
)
_CLOSES_OVER_MESH = (
    "moe_layer's activation closes over an array on Explicit mesh axes, which shard_map cannot do, "
    "so each device sorts and moves the rows of all devices. Call moe_layer with parallel inside "
    "your own shard_map, and pass that array to it."
)


def run_moe(
    layer: Layer,
    function: RowFunction | None,
    parallel: Parallel,
    tokens: Tokens,
    projections: Projections,
) -> jax.Array:
    """`local.run_moe` for arrays on a mesh."""
    mixture = Mixture(layer, function, levels_of(parallel))
    if function is None:
        return _jitted(mixture, parallel, tokens, projections)
    # A cached trace would keep what the function closed over when it was first called.
    return jax.jit(functools.partial(_run, mixture, parallel))(tokens, projections)


def _run(
    mixture: Mixture, parallel: Parallel, tokens: Tokens, projections: Projections
) -> jax.Array:
    args, run = (
        (meshes.untagged(tokens), projections),
        functools.partial(_on_mesh, mixture, parallel),
    )
    if mixture.function is not None or not meshes.is_partitioned(args):
        return run(*args)
    return composite("moe_layer", run, *args, beside_batch=lambda a: functools.partial(run, busy=a))


_jitted = jax.jit(_run, static_argnums=(0, 1))


def _on_mesh(
    mixture: Mixture, parallel: Parallel, tokens: Tokens, projections: Projections, busy: Axes = ()
) -> jax.Array:
    typed, projections = layouts.fitted_layout(mixture.layer, parallel, tokens.x, projections, busy)
    can_split_width = not mixture.function and layouts.width_fits(mixture.layer, typed, projections)
    layout = _choose_layout(mixture, parallel, tokens, projections, busy, typed, can_split_width)
    advice = NO_LAYOUT if can_split_width else NO_LAYOUT + _NO_WIDTH
    if layout is None:
        return warn_in_training(_gemm_by_gemm(mixture, tokens, projections), advice)
    body = functools.partial(run_shard, mixture, layout)
    if layout.manual:
        y = body(jax.tree.map(meshes.replicate, tokens), with_wide_gradients(layout, projections))
        return meshes.shard_rows_like(y, tokens.x)
    if _closes_over_mesh(mixture, tokens, projections):
        warnings.warn(_CLOSES_OVER_MESH, SlowPathWarning, stacklevel=2)
        return _gemm_by_gemm(mixture, tokens, projections)
    y = run_on_shards(mixture.layer, layout, body, tokens, with_wide_gradients(layout, projections))
    return warn_in_training(y, advice) if layout.mesh.empty else y


def _choose_layout(
    mixture: Mixture,
    parallel: Parallel,
    tokens: Tokens,
    projections: Projections,
    busy: Axes,
    layout: MeshLayout,
    can_split_width: bool,
) -> MeshLayout | None:
    """`layout` or a better one, or None if the layer is better split GEMM by GEMM."""
    layer, x, named = mixture.layer, tokens.x, named_axes(parallel)
    if layout.manual:
        return layout
    if any(0 in weights.shape[1:] for weights in sum(projections, ())):
        return None  # on Auto axes, a `shard_map` of empty weights crashes jax 0.11
    if layout.width and not can_split_width:
        if not any(named.values()):
            return None
        # The weights' types split the width, but this layer cannot run with its width split. So
        # find a layout without those axes, over which the weights are then gathered.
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

    def run(layer: Layer, arrays: Arrays, routing: Routing) -> jax.Array:
        experts, result = functools.partial(run_experts, layer), PartitionSpec(None, None)
        return meshes.left_to_partitioner(experts, NamedSharding(mesh, result))(arrays, routing)

    rows, ids, router_weights = map(whole, tokens)
    arrays = Arrays(rows, router_weights, *projections)
    y = on_tokens(mixture.layer, mixture.function, arrays, Routing(ids=ids), run)
    return meshes.shard_rows_like(y.reshape(*x.shape[:-1], y.shape[1]), x)
