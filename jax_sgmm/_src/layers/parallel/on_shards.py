"""Running a whole layer on each shard of a layout.

Left to themselves the primitives would add up the hidden rows after every GEMM, and could keep no
quantized residuals.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmm._src.core import collectives, meshes
from jax_sgmm._src.core.formats import F16, F32
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.operands import Layout, Operand, swap_if
from jax_sgmm._src.core.specs import Shards
from jax_sgmm._src.layers.layer import Layer, Projection, Weights, joins_halves
from jax_sgmm._src.layers.local import Projections
from jax_sgmm._src.layers.parallel.fsdp import gather_weights, with_common_scales
from jax_sgmm._src.layers.parallel.layout import MeshLayout, WeightAxes


def run_on_shards(
    layer: Layer,
    layout: MeshLayout,
    body: Callable,
    by_token: object,
    projections: Projections,
    *by_expert: jax.Array,
) -> jax.Array:
    """`body` of each device's shards of the arguments, split like the first leaf of `by_token`."""
    x, mesh = jax.tree.leaves(by_token)[0], layout.mesh
    if joins_halves(layer, projections[0]) and layout.shard_count(layout.width) > 1:
        projections = (_pair_halves(layout, projections[0][0]),), projections[1]
    args, per_token = (by_token, projections, *by_expert), _spec(*layout.tokens, ())
    specs = (
        jax.tree.map(lambda _: per_token, by_token),
        tuple(
            tuple(map(functools.partial(_specs_of_weights, layout), projection, axes))
            for projection, axes in zip(projections, layout.weights, strict=True)
        ),
        *(_spec(layout.experts, *[()] * (array.ndim - 1)) for array in by_expert),
    )
    placed = jax.tree.map(lambda array, spec: meshes.reshard(array, mesh, spec), args, specs)
    splits = any(entry for spec in jax.tree.leaves(specs) for entry in spec.partitions)
    # With nothing to split, a `vmap` may hold every axis of the mesh and leave `shard_map` none.
    if splits or layout.shard_count(mesh.auto_axes) > 1:
        body = jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=per_token)
    return meshes.shard_rows_like(body(*placed), x)


def _spec(*entries: Axes, reduced: frozenset = frozenset()) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in entries), reduced=reduced)


def _specs_of_weights(layout: MeshLayout, weights: Weights, axes: WeightAxes) -> Any:
    def trainable(array: jax.Array | None, *split: Axes) -> Any:
        """A weight that is `reduced` over the tokens' axes gets a gradient with no all-reduce."""
        if array is None:
            return None
        whole = set(layout.token_axes) - set(layout.experts + sum(split, ()))
        tags = jax.typeof(array).sharding.spec.reduced & whole
        return _spec(layout.experts, *split, reduced=tags)

    def quantized(operand: Operand | None) -> Any:
        if operand is None:
            return None
        rows, columns = axes.split[:: -1 if operand.layout is Layout.K_MAJOR else 1]
        assert operand.format is not None
        scale, group_scale = operand.scale, operand.group_scale
        specs: dict[str, Any] = {"data": _spec(layout.experts, rows, columns)}
        if scale is not None:
            along_k = () if operand.format.scale_spans_k else columns
            specs["scale"] = _spec(layout.experts, rows, along_k)
        if group_scale is not None:
            count, per_row = group_scale.shape
            specs["group_scale"] = _spec(layout.experts * (count > 1), rows * (per_row > 1))
        return dataclasses.replace(operand, **specs)

    return dataclasses.replace(
        weights,
        master=trainable(weights.master, *swap_if(weights.transposed, *axes.split)),
        bias=trainable(weights.bias, axes.width[1]),
        forward=quantized(weights.forward),
        dgrad=quantized(weights.dgrad),
        lora_a=trainable(weights.lora_a, axes.split[0], ()),
        lora_b=trainable(weights.lora_b, (), axes.split[1]),
    )


def _pair_halves(layout: MeshLayout, weights: Weights) -> Weights:
    """A joined weight, reordered so that each shard of its width is a joined weight too."""
    shards, mesh = layout.shard_count(layout.width), layout.mesh

    def reorder(array: jax.Array | None, axis: int) -> jax.Array | None:
        if array is None or array.shape[axis] == 1:
            return array

        def swap(array: jax.Array) -> jax.Array:
            cut = (*array.shape[:axis], 2, shards, array.shape[axis] // (2 * shards))
            pieces = array.reshape(*cut, *array.shape[axis + 1 :])
            return pieces.swapaxes(axis, axis + 1).reshape(array.shape)

        array = meshes.untagged(array)
        return meshes.left_to_partitioner(swap, NamedSharding(mesh, meshes.spec_of(array)))(array)

    def reorder_operand(operand: Operand | None) -> Operand | None:
        if operand is None:
            return None
        axis = 1 if operand.layout is Layout.K_MAJOR else 2
        data, scale = reorder(operand.data, axis), reorder(operand.scale, axis)
        assert data is not None
        return Operand(data, scale, reorder(operand.group_scale, 1), operand.format, operand.layout)

    return dataclasses.replace(
        weights,
        master=reorder(weights.master, 1 if weights.transposed else 2),
        bias=reorder(weights.bias, 1),
        forward=reorder_operand(weights.forward),
        dgrad=reorder_operand(weights.dgrad),
        lora_b=reorder(weights.lora_b, 2),
    )


def for_shard(
    layer: Layer, layout: MeshLayout, projections: Projections, x: jax.Array
) -> tuple[Layer, Projections]:
    """On a shard: the layer with the axes that its scales span, and its weights gathered."""
    rows = tuple(axis for axis in layout.axes if axis not in layout.experts + layout.width)
    spans_devices = collectives.device_count(rows + layout.width) > 1
    if layer.formats and not layer.formats.has_local_scales and spans_devices:
        layer = layer._replace(shards=Shards(m=rows, n=layout.width))

    def whole(weights: Weights, axes: WeightAxes) -> Weights:
        weights = with_common_scales(weights, axes) if layout.manual else weights
        return gather_weights(layer, weights, axes, x)

    up, down = (tuple(map(whole, *pair)) for pair in zip(projections, layout.weights, strict=True))
    return layer, (up, down)


def with_wide_gradients(layout: MeshLayout, projections: Projections) -> Projections:
    """float16 weights, biases and factors as float32, if several devices add up their gradients.

    One device's part of a gradient could overflow where the sum does not. The layer casts the
    weights back, so XLA drops both casts from the forward pass.
    """
    shares_weights = bool(set(layout.token_axes) - set(layout.experts + layout.width))

    def wide(array: jax.Array | None) -> jax.Array | None:
        return array.astype(F32) if array is not None and array.dtype == F16 else array

    def widened(weights: Weights) -> Weights:
        # The shards of the width share one factor of each adapter.
        if shares_weights or layout.width:
            a, b = wide(weights.lora_a), wide(weights.lora_b)
            weights = dataclasses.replace(weights, lora_a=a, lora_b=b)
        if not shares_weights:
            return weights
        # In bfloat16, the sum of the gradients sends half as many bytes.
        weights = dataclasses.replace(weights.rounded(), bias=wide(weights.bias))
        if weights.master is None or weights.master.dtype != F16:
            return weights
        return dataclasses.replace(weights, master=weights.master.astype(F32), widened=True)

    return tuple(map(widened, projections[0])), tuple(map(widened, projections[1]))


def with_wide_results(layer: Layer, x: jax.Array) -> tuple[Layer, jax.Array]:
    """The layer and its tokens, such that parts of `y` and `dx` are float32 in place of float16.

    Other devices or rounds add to those parts, which could overflow where their sum does not.
    """
    return (layer._replace(widened=True), x.astype(F32)) if x.dtype == F16 else (layer, x)


def with_bias_once(down: Projection, layout: MeshLayout) -> Projection:
    """The down projection, whose bias only the first shard of the width adds."""
    if not (down and layout.width) or (bias := down[0].bias) is None:
        return down
    bias, is_first = meshes.vary_together((bias, lax.axis_index(layout.width) == 0))
    return (dataclasses.replace(down[0], bias=jnp.where(is_first, bias, 0)),)
