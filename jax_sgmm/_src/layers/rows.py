"""Sorting a layer's rows by expert, and bringing them into the forms that its GEMMs take."""

from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_sgmm._src import ops
from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core import operands, routes, swizzle
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.operands import Layout, Operand
from jax_sgmm._src.core.recipes import MXFP4, MXFP8, UPCAST_OF, FormatPair
from jax_sgmm._src.core.routes import Routes
from jax_sgmm._src.core.specs import DispatchInputs, QuantizeInputs, QuantizeResult, QuantizeSpec
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.layer import Layer, Projection, Routing, Weights, has_adapters
from jax_sgmm._src.ops import Mode


class Groups(NamedTuple):
    """Which sorted rows each expert has."""

    bounds: jax.Array  # [G, 2]
    scale_bounds: jax.Array  # of the rows that may share a scale: `bounds`, cut by `Layer.batch`
    routes: Routes | None = None  # None if the rows arrived sorted


class Forms(NamedTuple):
    """The forms in which one pass gives a matrix of sorted rows."""

    spec: QuantizeSpec = QuantizeSpec()
    weighted: bool = False  # each row is first multiplied by its router weight
    via_plain: bool = False  # the pass writes plain rows, which a second one quantizes

    @property
    def first_pass(self) -> QuantizeSpec:
        if not self.via_plain:
            return self.spec
        return self.spec._replace(rowwise=None, columnwise=None, plain=True)


class Rows(NamedTuple):
    """A matrix of sorted rows. Its dead rows hold garbage, so only the operations may read it."""

    rowwise: Operand | None = None  # for the forward GEMM and dgrad
    columnwise: Operand | None = None  # for wgrad
    plain: jax.Array | None = None
    dbias: jax.Array | None = None  # the sum of each group's rows


def as_read(call: Call, fmt: Format, projection: Projection, mode: Mode) -> Format:
    """The format in which a projection's GEMMs take rows of `fmt`: that, or its upcast values.

    Hopper upcasts MXFP8 rows, and any that meet 4-bit weights, but for MXFP4's forward GEMM. Some
    of the GEMMs for decode, for adapters and for frozen FP8 weights read the rows in FP8.
    """
    is_decode = cuda.is_decode(call.rows, call.arrays.experts)
    if call.capability != cuda.HOPPER or call.obstacle or is_decode or has_adapters(projection):
        return fmt

    def upcasts(weights: Weights) -> bool:
        stored = weights.forward.format if weights.frozen and weights.forward else None
        if stored is None or mode is Mode.WGRAD:
            return fmt == MXFP8
        multiplies_fp8 = mode is Mode.FORWARD and stored.is_stored_as(MXFP4)
        return stored.is_packed and not multiplies_fp8

    return UPCAST_OF.get(fmt, fmt) if all(map(upcasts, projection)) else fmt


def sort(layer: Layer, experts: int, routing: Routing) -> Groups:
    """The groups of the rows that this call takes."""
    if routing.ids is None:
        assert routing.bounds is not None
        return Groups(routing.bounds, routing.bounds)
    order, bounds = ops.sort_by_expert(routing.ids, experts * layer.batch)
    if layer.window is not None and routing.first_row is not None:
        order, bounds = routes.window(order, bounds, routing.first_row, layer.window)
    order, bounds = checkpoint_name((order, bounds), f"{layer.name}_routes")
    if layer.batch == 1:
        return Groups(bounds, bounds, order)
    # An expert's rows reach from the start of its first member's to the end of its last one's.
    return Groups(bounds.reshape(experts, -1)[:, :: 2 * layer.batch - 1], bounds, order)


def dispatched(
    x: jax.Array | Operand, forms: Forms, groups: Groups, router_weights: jax.Array | None = None
) -> Rows:
    """Gather the tokens `x` into sorted rows, in `forms`. Without routes, `x` is sorted."""
    if groups.routes is None:
        assert not isinstance(x, Operand)
        return quantized((x,), forms, groups)
    weights = router_weights if forms.weighted else None
    inputs = DispatchInputs(x, groups.routes, groups.bounds, weights)
    return finished(ops.dispatch(inputs, forms.first_pass), forms, groups)


def quantized(rows: tuple[jax.Array, ...], forms: Forms, groups: Groups) -> Rows:
    """Sorted rows, after any activation in `forms`, which may take them as (gate, up)."""
    result = ops.quantize_forms(QuantizeInputs.of(rows, groups.bounds), forms.first_pass)
    return finished(result, forms, groups)


def finished(result: QuantizeResult, forms: Forms, groups: Groups) -> Rows:
    """The operands for the `result` of `forms.first_pass`."""
    (rowwise, columnwise, plain, dbias), spec = result, forms.spec
    if forms.via_plain:
        assert plain is not None
        cast = QuantizeSpec(spec.rowwise, spec.columnwise, zero_padding=False)
        if groups.scale_bounds.shape != groups.bounds.shape:
            inputs = QuantizeInputs(plain, bounds=groups.scale_bounds)
            rowwise = ops.quantize_forms(inputs, cast._replace(columnwise=None)).rowwise
            cast = cast._replace(rowwise=None)
        second = ops.quantize_forms(QuantizeInputs(plain, bounds=groups.bounds), cast)
        rowwise, columnwise = rowwise or second.rowwise, second.columnwise
    rows = Rows(plain=plain, dbias=dbias)
    if plain is not None:
        rows = Rows(Operand(plain), Operand(plain, layout=Layout.MN_MAJOR), plain, dbias)
    if rowwise and spec.rowwise:
        rows = rows._replace(rowwise=operands.from_rows(rowwise, spec.rowwise, groups.scale_bounds))
    if columnwise and spec.columnwise:
        rows = rows._replace(columnwise=operands.from_tiles(columnwise, spec.columnwise))
    if spec.swizzled:
        of_rows, of_columns = (x and swizzle.marked(x) for x in rows[:2])
        rows = rows._replace(rowwise=of_rows, columnwise=of_columns)
    return rows


def for_gathering(
    x: jax.Array | Operand, groups: Groups, pair: FormatPair | None
) -> tuple[Operand, jax.Array]:
    """What a GEMM of `pair` takes in place of sorted rows: the tokens, and each row's token."""
    assert groups.routes is not None
    if not isinstance(x, Operand):
        x = Operand(x) if pair is None else ops.quantize_tokens(x, pair.a)
    return x, groups.routes.token_of_row


def from_choices(per_choice: jax.Array, groups: Groups) -> jax.Array:
    """The sorted rows of a matrix that has a row for each choice."""
    if groups.routes is None:
        return per_choice
    inputs = DispatchInputs(per_choice, routes.by_choice(groups.routes), groups.bounds)
    rows = ops.dispatch(inputs, QuantizeSpec(plain=True, zero_padding=False)).plain
    assert rows is not None
    return rows


def to_choices(rows: jax.Array, groups: Groups) -> jax.Array:
    """The inverse of `from_choices`, with zeros for a choice that has no row."""
    if groups.routes is None:
        return rows
    return ops.combine(rows, groups.routes.row_of_choice.reshape(-1, 1), None, rows.dtype)
