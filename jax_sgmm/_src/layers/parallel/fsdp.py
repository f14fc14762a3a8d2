"""Gathering a weight's shards for use, quantized where that changes no scale."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_sgmm._src import ops
from jax_sgmm._src.core import collectives, meshes, operands
from jax_sgmm._src.core.formats import E8M0, F32, Format
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.operands import Layout, Operand, swap_if
from jax_sgmm._src.core.specs import QuantizeInputs, QuantizeSpec
from jax_sgmm._src.layers.layer import Layer, Weights
from jax_sgmm._src.layers.parallel.layout import WeightAxes

Gather = Callable[[jax.Array, tuple[Axes, Axes]], jax.Array]


def gather_weights(layer: Layer, weights: Weights, axes: WeightAxes, x: jax.Array) -> Weights:
    """`weights`, whole along their gathered axes, for use with the tokens `x`.

    Where they travel quantized, nothing reads the gathered master. It is there for its transpose,
    the reduce-scatter of the gradient.
    """
    if not any(axes.gathered):
        return weights
    weights = weights.rounded()

    def gather(stack: jax.Array, split: tuple[Axes, Axes]) -> jax.Array:
        for axis, names in zip((-2, -1), split, strict=True):
            stack = collectives.all_gather(stack, names, stack.ndim + axis, like=x)
        return stack

    forward, dgrad = weights.forward, weights.dgrad
    of_forward, of_dgrad = layer.formats.of_weights if layer.formats else (None, None)
    if forward is None and of_forward and of_dgrad:
        forward, dgrad = _quantize_shard(weights, of_forward, of_dgrad, axes)
    forward = forward and _gather_operand(forward, axes.gathered[::-1], gather)
    if dgrad and forward and _transposes_exactly(of_forward, of_dgrad):
        dgrad = _transposed(forward)
    elif dgrad:
        dgrad = _gather_operand(dgrad, axes.gathered, gather)
    dgrad = checkpoint_name(dgrad, f"{layer.name}_weights")

    def trainable(stack: jax.Array | None, split: tuple[Axes, Axes]) -> jax.Array | None:
        return None if stack is None else gather(meshes.vary_together(stack), split)

    along_k, along_n = axes.gathered
    return dataclasses.replace(
        weights,
        master=trainable(weights.master, swap_if(weights.transposed, along_k, along_n)),
        forward=forward,
        dgrad=dgrad,
        lora_a=trainable(weights.lora_a, (along_k, ())),
        lora_b=trainable(weights.lora_b, ((), along_n)),
    )


def with_common_scales(weights: Weights, axes: WeightAxes) -> Weights:
    """Give all shards the largest of their scales, wherever one scale must cover them all.

    A user's `shard_map` may have quantized each shard alone. Scales that agree change nothing.
    """
    if not any(axes.gathered):
        return weights
    forward = weights.forward and _with_common_scales(weights.forward, axes.gathered[::-1])
    dgrad = weights.dgrad and _with_common_scales(weights.dgrad, axes.gathered)
    return dataclasses.replace(weights, forward=forward, dgrad=dgrad)


def _with_common_scales(operand: Operand, split: tuple[Axes, Axes]) -> Operand:
    def common(scale: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
        """The devices' largest scale, and this device's over that."""
        own = scale.astype(F32)
        largest = lax.pmax(lax.stop_gradient(abs(own)), axes)
        largest = jnp.where(largest == 0, 1, largest) * jnp.ones_like(own)
        return largest.astype(scale.dtype), jnp.where(own == largest, 1, own / largest)

    def times(array: jax.Array, ratio: jax.Array) -> jax.Array:
        return (array.astype(F32) * ratio).astype(array.dtype)

    data, scale, group_scale, fmt = operand.data, operand.scale, operand.group_scale, operand.format
    assert fmt is not None
    if group_scale is not None:
        axes = split[1] if group_scale.shape[1] > 1 else split[0] + split[1]
        group_scale, ratio = common(group_scale, axes)
        if scale is None or scale.dtype == E8M0 or ratio.shape[1] not in (1, scale.shape[1]):
            data = times(data, ratio[:, :, None])
        else:
            scale = times(scale, ratio[:, :, None])
    if scale is not None and fmt.scale_spans_k and split[1]:
        scale, ratio = common(scale, split[1])
        data = times(data, ratio)
    return Operand(data, scale, group_scale, fmt, operand.layout)


def _transposes_exactly(forward: Format | None, dgrad: Format | None) -> bool:
    """Whether dgrad's copy of a weight is the transpose of the forward copy."""
    return bool(forward and forward == dgrad and len(set(forward.block or ())) < 2)


def _quantize_shard(
    weights: Weights, forward: Format, dgrad: Format, axes: WeightAxes
) -> tuple[Operand | None, Operand | None]:
    """The two operands with the scales of the whole weight, unless the shard cuts a block."""
    assert weights.master is not None
    (_, k, n), split = weights.shape, axes.gathered
    if operands.cuts_blocks(forward, (n, k), split[::-1]) or operands.cuts_blocks(
        dgrad, (k, n), split
    ):
        return None, None
    inputs = QuantizeInputs(lax.stop_gradient(weights.master))
    transposed = weights.transposed

    def operand(spec: QuantizeSpec, fmt: Format, layout: Layout) -> Operand:
        result = ops.quantize_across(inputs, spec, swap_if(transposed, *axes.split))
        parts = result.rowwise or result.columnwise
        assert parts is not None
        return operands.from_stack(parts, fmt, layout)

    return (
        operand(QuantizeSpec.of_weights(forward, None, transposed), forward, Layout.K_MAJOR),
        operand(QuantizeSpec.of_weights(None, dgrad, transposed), dgrad, Layout.MN_MAJOR),
    )


def _gather_operand(operand: Operand, split: tuple[Axes, Axes], gather: Gather) -> Operand:
    """A quantized stack whole. `split` has the axes that cut the rows and columns of its data."""
    assert operand.format is not None
    data, scale, group_scale = operand.data, operand.scale, operand.group_scale
    if scale is not None:
        scale = gather(scale, (split[0], () if operand.format.scale_spans_k else split[1]))
    if group_scale is not None and group_scale.shape[1] > 1:
        group_scale = gather(group_scale, ((), split[0]))
    return Operand(gather(data, split), scale, group_scale, operand.format, operand.layout)


def _transposed(forward: Operand) -> Operand:
    scale = None if forward.scale is None else forward.scale.mT
    return Operand(forward.data.mT, scale, forward.group_scale, forward.format, Layout.MN_MAJOR)
