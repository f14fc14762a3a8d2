"""`Quantized`, the pytree of elements and scales: its checks, its value and its GEMM operand."""

import dataclasses
import functools
import json
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.core import checks, cuts, dequantization, groups, meshes, operands, tiles
from jax_sgmm._src.core.formats import (
    BF16,
    ELEMENTS,
    F32,
    NARROW_SCALES,
    Block,
    Format,
)
from jax_sgmm._src.core.gradient_guards import constant, rounded_from
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.operands import Layout, Operand, Parts
from jax_sgmm._src.core.tiles import TILE

SCALES = (*checks.FLOATS, *NARROW_SCALES)

_LEAVES = ("data", "scale", "group_scale", "group_sizes", "value")


class Structure(NamedTuple):
    """The static part of a `Quantized`."""

    block: Block | None
    transposed: bool = False
    ragged_length: int | None = None  # if the data is tiled, the length of its contracted axis
    differentiable: bool = False


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Quantized:
    """A matrix or a stack of matrices, with value `data * scale * group_scale`.

    Args:
        data: `[R, K]` or `[G, R, K]` in FP8 or FP4, with the contracted axis last.
        scale: `[..., ceil(R/r), ceil(K/k)]`, one entry for each block.
        block: `(r, k)`, where `k=None` stands for the whole contracted axis.
        group_scale: A scalar, `[G]`, or for a stack `[G, R]`.
        group_sizes: Splits the R rows of a matrix into groups.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import Quantized
        >>> data = jnp.ones((1, 4), jnp.float8_e4m3fn)
        >>> Quantized(data, jnp.array([[2.0, 3.0]]), block=(1, 2)).dequantize().tolist()
        [[2.0, 2.0, 3.0, 3.0]]
    """

    data: jax.Array
    scale: jax.Array | None
    group_scale: jax.Array | None
    group_sizes: jax.Array | None
    value: jax.Array | None  # with differentiable=True, the array that gradients go to
    _structure: Structure

    def __init__(
        self,
        data: ArrayLike,
        scale: ArrayLike | None = None,
        *,
        block: Block | None = None,
        group_scale: ArrayLike | None = None,
        group_sizes: Integers | None = None,
    ) -> None:
        elements = checks.typed_array("data", data, tuple(ELEMENTS))
        checks.check_rank("data", elements.shape, "[R, K]", "[G, R, K]")
        block = check_block(block)
        sizes = _check_sizes(group_sizes, elements.shape)
        scales = _check_scale(scale, block, elements.shape)
        group_scales = _check_group_scale(group_scale, sizes, elements.shape)
        leaves = jax.tree.map(jnp.asarray, (elements, scales, group_scales, sizes))
        self._fill(Structure(block), leaves)

    def _fill(self, structure: Structure, leaves: Any) -> None:
        vars(self).update(zip(_LEAVES, (*leaves, None), strict=False), _structure=structure)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Structure | cuts.Tracked]:
        names = _LEAVES if self._structure.differentiable else _LEAVES[:-1]
        keyed = [(jax.tree_util.GetAttrKey(name), vars(self)[name]) for name in names]
        extent, origin = _extent(self), vars(self).get("_origin")
        if extent is None or not (origin or cuts.can_hide_a_cut(extent, self.block)):
            return keyed, self._structure
        return keyed, cuts.Tracked(self._structure, origin or extent, origin is not None)

    @classmethod
    def tree_unflatten(cls, structure: Structure | cuts.Tracked, leaves: Any) -> "Quantized":
        # Unchecked, since transformations pass placeholders and extra leading axes.
        quantized = object.__new__(cls)
        quantized._fill(_bare(structure), leaves)
        if isinstance(structure, cuts.Tracked):
            extent = _extent(quantized)
            if extent and cuts.is_displaced(structure.origin, extent, quantized.block):
                vars(quantized)["_origin"] = structure.origin
        return quantized

    def __getattribute__(self, name: str) -> Any:
        attribute = super().__getattribute__(name)
        # The gradient goes to `value`, so arithmetic on the parts would silently lose it.
        if name in Parts._fields and attribute is not None and isinstance(self.value, Tracer):
            return rounded_from(attribute, self.value)
        return attribute

    @property
    def block(self) -> Block | None:
        """The extent in `data` of one entry of `scale`."""
        return self._structure.block

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value, in this view."""
        if self._structure.ragged_length is None:
            *stack, rows, columns = parts_of(self).data.shape
        else:
            (*stack, _, rows, _), columns = parts_of(self).data.shape, self._structure.ragged_length
        return (*stack, columns, rows) if self._structure.transposed else (*stack, rows, columns)

    @property
    def ndim(self) -> int:
        """The number of dimensions of the value."""
        return len(self.shape)

    @property
    def mT(self) -> "Quantized":
        """The view with the last two axes swapped. No data moves."""
        structure = self._structure._replace(transposed=not self._structure.transposed)
        view = object.__new__(type(self))
        vars(view).update(vars(self), _structure=structure)
        return view

    def dequantize(self, dtype: DTypeLike | None = jnp.float32) -> jax.Array:
        """The value as an ordinary array, computed in float32 and rounded to `dtype`."""
        checks.check_static("the Quantized", parts_of(self).data.shape)
        dtype = F32 if dtype is None else dtype
        return _dequantize(self, checks.as_dtype("dtype", dtype, checks.FLOATS_AND_DOUBLE))

    def __repr__(self) -> str:
        def describe(leaf: Any) -> str:
            is_array = hasattr(leaf, "dtype") and hasattr(leaf, "shape")
            return f"{leaf.dtype}{list(leaf.shape)}" if is_array else repr(leaf)

        leaves = [(name, vars(self)[name]) for name in _LEAVES]
        fields = [f"{name}={describe(leaf)}" for name, leaf in leaves if leaf is not None]
        view = ".mT" if self._structure.transposed else ""
        return f"Quantized({', '.join(fields)}, block={self.block}){view}"


Quantized.__module__ = Structure.__module__ = "jax_sgmm.quantized"  # the name that pickles hold


def structure_of(quantized: Quantized) -> Structure:
    """The static part of `quantized`, for the rest of the library."""
    return quantized._structure


def parts_of(quantized: Quantized) -> Parts:
    """The data and scales of `quantized`, without the guard that users get on their gradient."""
    return Parts(*(vars(quantized)[name] for name in Parts._fields))


def format_of(quantized: Quantized) -> Format:
    """The format of `quantized`. Stored data does not name one, so it is read from the leaves."""
    (data, scale, _), block = parts_of(quantized), quantized.block
    # Only `quantize` makes differentiable ones, and its scales per 128 are powers of two.
    blockwise = quantized.value is not None and block is not None and block[1] == TILE
    scale_dtype = None if scale is None else scale.dtype
    return Format(data.dtype, block, scale_dtype, "power_of_two" if blockwise else None)


def _bare(structure: Structure | cuts.Tracked) -> Structure:
    return structure.structure if isinstance(structure, cuts.Tracked) else structure


def _extent(quantized: Quantized) -> cuts.Extent | None:
    fields = vars(quantized)
    splits_rows = fields["_structure"].ragged_length is None
    return cuts.extent_of(parts_of(quantized), fields["group_sizes"] if splits_rows else None)


def check_leaves(name: str, quantized: Quantized) -> None:
    """Refuse a matrix or stack whose leaves were sliced or sharded out of step with its blocks."""
    block, _, length, _ = structure_of(quantized)
    parts, sizes = parts_of(quantized), quantized.group_sizes
    cuts.check_shapes(name, parts, sizes, quantized.value, block, length)
    if (origin := vars(quantized).get("_origin")) and (extent := _extent(quantized)):
        cuts.check_origin(name, origin, extent, block)


def _serialize(structure: Structure | cuts.Tracked) -> bytes:
    return json.dumps(_bare(structure)._asdict()).encode()


def _deserialize(serialized: bytes) -> Structure:
    fields = json.loads(serialized)
    return Structure(**fields | {"block": check_block(fields["block"])})


export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_sgmm.Quantized",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
)


def check_block(block: Any) -> Block | None:
    """`block` as a tuple of Python integers."""
    if block is None:
        return None
    usage = f"block must be a pair (r, k) of positive integers, where k may be None, not {block!r}"
    if not isinstance(block, tuple | list | np.ndarray):
        raise TypeError(usage)
    if len(block) != 2:
        raise ValueError(usage)
    extents = block[:1] if block[1] is None else block
    if not all(isinstance(extent, numbers.Integral) for extent in extents):
        raise TypeError(usage)
    if min(extents) < 1:
        raise ValueError(usage)
    return int(block[0]), None if block[1] is None else int(block[1])


def _check_sizes(group_sizes: Integers | None, shape: tuple[int, ...]) -> Any:
    if group_sizes is None:
        return None
    if len(shape) == 3:
        raise ValueError(
            f"group_sizes splits the rows of a matrix, but data is a stack of shape {shape}, whose "
            "members are its groups; leave group_sizes out"
        )
    return groups.check_sizes(group_sizes, shape[0])


def _check_scale(scale: Any, block: Block | None, shape: tuple[int, ...]) -> Any:
    if scale is None and block is None:
        return None
    if scale is None:
        raise ValueError(f"block={block} was given without scale; pass both or neither")
    if block is None:
        raise ValueError(
            "scale needs block=(r, k), the extent of one of its entries; pass a scale for whole "
            "matrices as group_scale"
        )
    scale, expected = checks.scale_array("scale", scale, SCALES), cuts.scale_shape(shape, block)
    checks.check_shape("scale", scale.shape, expected, f"for data {shape} and block={block}")
    return scale


def _check_group_scale(group_scale: Any, sizes: Any, shape: tuple[int, ...]) -> Any:
    if group_scale is None:
        return None
    group_scale = checks.scale_array("group_scale", group_scale, SCALES).astype(F32)
    if len(shape) == 3:
        allowed = [(), shape[:1], shape[:2]]
    else:
        allowed = [()] if sizes is None else [(), sizes.shape]
    if group_scale.shape not in allowed:
        hint = "; one scale for each group needs group_sizes" if len(allowed) == 1 else ""
        raise ValueError(
            f"group_scale must have shape {checks.one_of(allowed)} for data {shape}, but has "
            f"{group_scale.shape}{hint}"
        )
    return (
        jnp.broadcast_to(group_scale, shape[:1])
        if len(shape) == 3 and not group_scale.ndim
        else group_scale
    )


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
    """Its data and scales as a GEMM's operand: as stored, whatever the view, with no gradient."""
    parts, fmt = meshes.untagged(constant(parts_of(quantized))), format_of(quantized)
    if is_tiled(quantized):
        return operands.from_tiles(parts, fmt)
    if quantized.ndim == 3:
        return operands.from_stack(parts, fmt)
    if parts.group_scale is None:
        return operands.from_rows(parts, fmt, None)
    parts = parts._replace(group_scale=meshes.replicate(parts.group_scale))
    return operands.from_rows(parts, fmt, own_bounds(quantized))


def exact_dtype(quantized: Quantized) -> np.dtype:
    """The narrowest of bfloat16 and float32 that holds its value exactly."""
    fmt = format_of(quantized)
    exact = fmt.fits_bfloat16 or fmt.power_of_two
    return BF16 if exact and parts_of(quantized).group_scale is None else F32


def exact_value(matrix: Any) -> Any:
    """The value of a `Quantized` in its `exact_dtype`, and anything else as it is."""
    return matrix.dequantize(exact_dtype(matrix)) if isinstance(matrix, Quantized) else matrix


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(quantized: Quantized, dtype: np.dtype) -> jax.Array:
    """`Quantized.dequantize`."""
    if quantized.ndim > (3 if quantized.group_sizes is None else 2):
        return jax.vmap(lambda member: _dequantize(member, dtype))(quantized)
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

    def compute(operand: Operand, bounds: jax.Array | None) -> jax.Array:
        if 0 in shape or (bounds is not None and len(bounds) == 0):
            return jnp.zeros(shape, dtype)
        value = dequantization.dequantize(operand, dtype, bounds)
        if length is not None:
            assert bounds is not None
            return tiles.from_tiles(value, bounds, length).T
        return value if bounds is None else tiles.zero_dead_rows(value, bounds)

    operand, mesh = as_operand(quantized), meshes.mesh_of(quantized)
    spec = meshes.spec_of(operand.data)
    spec = PartitionSpec(spec[1], None) if operand.layout is Layout.TILED else spec
    return meshes.left_to_partitioner(compute, NamedSharding(mesh, spec))(
        operand, own_bounds(quantized)
    )
