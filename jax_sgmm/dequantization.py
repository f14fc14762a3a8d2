"""What a `Quantized` stands for: its value, its operand for a product, and its gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmm import groups, meshes, operands
from jax_sgmm.backends.specs import TILE, Layout, Operand
from jax_sgmm.backends.xla import operands as values
from jax_sgmm.backends.xla import tiles
from jax_sgmm.gradient_guards import constant
from jax_sgmm.quantized import Quantized, check_leaves, parts_of, structure_of


def is_tiled(quantized: Quantized) -> bool:
    """Whether it was quantized along a ragged axis."""
    return structure_of(quantized).ragged_length is not None


def own_bounds(quantized: Quantized) -> jax.Array | None:
    """The bounds of the sizes that it was made with."""
    if quantized.group_sizes is None:
        return None
    length = structure_of(quantized).ragged_length
    return groups.bounds_of(
        quantized.group_sizes, len(parts_of(quantized).data) if length is None else length
    )


def as_operand(quantized: Quantized) -> Operand:
    """Its data and scales as they are stored, whatever the view, and with no gradient."""
    parts = meshes.untagged(constant(parts_of(quantized)))
    if is_tiled(quantized):
        return operands.from_tiles(parts, quantized.block)
    if quantized.ndim == 3:
        return operands.from_stack(parts, quantized.block)
    if parts.group_scale is None:
        return operands.from_rows(parts, quantized.block, None)
    parts = parts._replace(group_scale=meshes.replicate(parts.group_scale))
    return operands.from_rows(parts, quantized.block, own_bounds(quantized))


def exact_dtype(quantized: Quantized) -> np.dtype:
    """bfloat16 where that holds its value exactly, since it multiplies faster, else float32."""
    # Only `quantize` makes differentiable ones, and its scales per 128 are powers of two.
    made_blockwise = quantized.value is not None and (quantized.block or (1, None))[1] == TILE
    return operands.BF16 if made_blockwise else operands.exact_dtype(quantized)


def exact_value(matrix: Any) -> Any:
    """The value of a `Quantized` in its `exact_dtype`, and anything else as it is."""
    return matrix.dequantize(exact_dtype(matrix)) if isinstance(matrix, Quantized) else matrix


@functools.partial(jax.jit, static_argnums=1)
def dequantize(quantized: Quantized, dtype: np.dtype) -> jax.Array:
    """`Quantized.dequantize`."""
    if quantized.ndim > (3 if quantized.group_sizes is None else 2):
        return jax.vmap(lambda member: dequantize(member, dtype))(quantized)
    check_leaves("the Quantized", quantized)
    stored = _stored_value(quantized, dtype)
    if quantized.value is not None:
        stored, value = meshes.vary_together((stored, quantized.value.astype(dtype)))
        stored = _straight_through(stored, meshes.shard_like(value, jax.typeof(stored)))
    return stored.mT if structure_of(quantized).transposed else stored


@jax.custom_jvp
def _straight_through(rounded: jax.Array, value: jax.Array) -> jax.Array:
    return rounded


@_straight_through.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _straight_through(*primals), tangents[1]


def _stored_value(quantized: Quantized, dtype: np.dtype) -> jax.Array:
    """The value with its contracted axis last."""
    length = structure_of(quantized).ragged_length
    shape = (quantized.mT if structure_of(quantized).transposed else quantized).shape

    def compute(operand: Operand, bounds: Any) -> jax.Array:
        if 0 in shape or (bounds is not None and len(bounds) == 0):
            return jnp.zeros(shape, dtype)
        value = values.dequantize(operand, dtype, bounds)
        if length is not None:
            return tiles.from_tiles(value, bounds, length).T
        return value if bounds is None else tiles.zero_dead_rows(value, bounds)

    operand, mesh = as_operand(quantized), meshes.mesh_of(quantized)
    spec = meshes.spec_of(operand.data)
    spec = PartitionSpec(spec[1], None) if operand.layout is Layout.TILED else spec
    return meshes.left_to_partitioner(compute, NamedSharding(mesh, spec))(
        operand, own_bounds(quantized)
    )
