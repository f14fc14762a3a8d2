"""`Quantized`, the pytree of elements and scales: its checks, its value and its GEMM operand."""

import functools
import json
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.core import (
    checks,
    cuts,
    dequantization,
    gradient_guards,
    groups,
    leaf_checks,
    meshes,
    operands,
    tiles,
)
from jax_sgmm._src.core.formats import BF16, ELEMENTS, F32, Block, Format
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.leaf_checks import check_block
from jax_sgmm._src.core.operands import Layout, Operand, Parts
from jax_sgmm._src.core.tiles import TILE

# The names of the leaves, which pickles and Orbax checkpoints hold.
_LEAVES = ("data", "scale", "group_scale", "group_sizes", "value")

Leaves = tuple[jax.Array | None, ...]


class Structure(NamedTuple):
    """The static part of a `Quantized`."""

    block: Block | None
    transposed: bool = False
    ragged_length: int | None = None  # if the data is tiled, the length of its contracted axis
    differentiable: bool = False
    made_for: str | None = None  # for a square weight from `quantize_weights`, which copy it is


StaticPart = Structure | cuts.Tracked[Structure]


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
        sizes = leaf_checks.check_sizes(group_sizes, elements.shape)
        scales = leaf_checks.check_scale(scale, block, elements.shape)
        group_scales = leaf_checks.check_group_scale(group_scale, sizes, elements.shape)
        self._fill(Structure(block), (jnp.asarray(elements), scales, group_scales, sizes))

    def _fill(self, structure: Structure, leaves: Leaves) -> None:
        vars(self).update(zip(_LEAVES, (*leaves, None), strict=False), _structure=structure)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot assign to {name}: a Quantized is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"cannot delete {name}: a Quantized is immutable")

    def __getstate__(self) -> dict[str, object]:
        return {name: field for name, field in vars(self).items() if name != "_flattened"}

    @functools.cached_property
    def _flattened(self) -> tuple[Leaves, StaticPart]:
        """The leaves and the static part, which `jit` reads in every call."""
        names = _LEAVES if self._structure.differentiable else _LEAVES[:-1]
        leaves = tuple(vars(self)[name] for name in names)
        extent, origin = _extent(self), vars(self).get("_origin")
        if extent is None or not (origin or cuts.can_hide_a_cut(extent, self.block)):
            return leaves, self._structure
        return leaves, cuts.track(self._structure, origin or extent, origin is not None)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array | None]], StaticPart]:
        leaves, static = self._flattened
        return list(zip(map(jax.tree_util.GetAttrKey, _LEAVES), leaves, strict=False)), static

    @classmethod
    def tree_unflatten(cls, static: StaticPart, leaves: Iterable[jax.Array | None]) -> "Quantized":
        # Shapes and dtypes are checked on use, since transformations pass placeholders and extra
        # leading axes.
        quantized = object.__new__(cls)
        quantized._fill(_untracked(static), tuple(leaves))
        gradient_guards.refuse_as_parameters(parts_of(quantized))
        if isinstance(static, cuts.Tracked):
            extent = _extent(quantized)
            if extent and cuts.is_displaced(static.origin, extent, quantized.block):
                vars(quantized)["_origin"] = static.origin
        return quantized

    @property
    def data(self) -> jax.Array:
        """The elements, with the contracted axis last."""
        return self._guarded(parts_of(self).data)

    @property
    def scale(self) -> jax.Array | None:
        """One factor for each block of `data`."""
        scale = parts_of(self).scale
        return None if scale is None else self._guarded(scale)

    @property
    def group_scale(self) -> jax.Array | None:
        """A further factor for the whole array, for each group, or for each row of a stack."""
        group_scale = parts_of(self).group_scale
        return None if group_scale is None else self._guarded(group_scale)

    def _guarded(self, part: jax.Array) -> jax.Array:
        # The gradient goes to `value`, so arithmetic on a part would silently lose it.
        if isinstance(self.value, Tracer):
            return gradient_guards.rounded_from(part, self.value)
        return part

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
        return restructured(self, transposed=not self._structure.transposed)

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

# An `attrgetter` runs no Python code, so a `Quantized` costs a jitted call about what a tuple does.
jax.tree_util.register_pytree_with_keys(
    Quantized,
    Quantized.tree_flatten_with_keys,
    Quantized.tree_unflatten,
    flatten_func=operator.attrgetter("_flattened"),
)


def structure_of(quantized: Quantized) -> Structure:
    """The static part of `quantized`, for the rest of the library."""
    return quantized._structure


def restructured(quantized: Quantized, **changes: Any) -> Quantized:
    """The same leaves, with `changes` to the static part."""
    view = object.__new__(type(quantized))
    vars(view).update(quantized.__getstate__(), _structure=quantized._structure._replace(**changes))
    return view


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


def _untracked(static: StaticPart) -> Structure:
    return static.structure if isinstance(static, cuts.Tracked) else static


def _extent(quantized: Quantized) -> cuts.Extent | None:
    fields = vars(quantized)
    splits_rows = fields["_structure"].ragged_length is None
    return cuts.extent_of(parts_of(quantized), fields["group_sizes"] if splits_rows else None)


def check_leaves(name: str, quantized: Quantized) -> None:
    """Refuse a matrix or stack whose leaves were cast, or were cut inside its blocks."""
    block, length = quantized.block, structure_of(quantized).ragged_length
    parts, sizes = parts_of(quantized), quantized.group_sizes
    leaf_checks.check_dtypes(name, parts, sizes, quantized.value)
    cuts.check_shapes(name, parts, sizes, quantized.value, block, length)
    if (origin := vars(quantized).get("_origin")) and (extent := _extent(quantized)):
        cuts.check_origin(name, origin, extent, block)


def _serialize(static: StaticPart) -> bytes:
    return json.dumps(_untracked(static)._asdict()).encode()


def _deserialize(serialized: bytes) -> Structure:
    fields = json.loads(serialized)
    return Structure(**fields | {"block": check_block(fields["block"])})


export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_sgmm.Quantized",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
)


def is_tiled(quantized: Quantized) -> bool:
    """Whether it was quantized along a ragged axis."""
    return structure_of(quantized).ragged_length is not None


def own_bounds(quantized: Quantized) -> jax.Array | None:
    """The first and the end row of each group, by the `group_sizes` that it was made with."""
    if quantized.group_sizes is None:
        return None
    length = structure_of(quantized).ragged_length
    return groups.bounds_of(
        quantized.group_sizes, len(parts_of(quantized).data) if length is None else length
    )


def as_operand(quantized: Quantized) -> Operand:
    """Its data and scales as a GEMM's operand: as stored, whatever the view, with no gradient."""
    parts = meshes.untagged(gradient_guards.constant(parts_of(quantized)))
    fmt = format_of(quantized)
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


def exact_value(matrix: jax.Array | Quantized) -> jax.Array:
    """The value of a `Quantized` in its `exact_dtype`, and anything else as it is."""
    return matrix.dequantize(exact_dtype(matrix)) if isinstance(matrix, Quantized) else matrix


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(quantized: Quantized, dtype: np.dtype) -> jax.Array:
    """`Quantized.dequantize`. Leading axes beyond its own, as of stacked layers, are mapped."""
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
def _straight_through_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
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
