"""The grouped GEMM, as one bilinear primitive.

With tokens `x [m, k]`, weights `w [g, k, n]` and cotangents `dy [m, n]`, its three modes are

    forward: y = x @ w        dgrad: dx = dy @ w.T        wgrad: dw = x.T @ dy

and the transposes of each are the other two, so that one rule reaches derivatives of every order.
Forward and dgrad are M-grouped GEMMs, and wgrad is K-grouped.
Given a recipe it quantizes its plain operands itself, each device its own shard, in the format
that goes with the operand's place in these formulas.
"""

import dataclasses
import enum
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax

from jax_sgmm._src.backends import cuda, xla
from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core import checks, meshes, operands, routes, swizzle, tiles
from jax_sgmm._src.core.formats import BF16, F32
from jax_sgmm._src.core.operands import Layout, Operand, swap_if
from jax_sgmm._src.core.recipes import FormatPair, TrainingFormats
from jax_sgmm._src.core.specs import GemmInputs, GemmSpec, QuantizeInputs, QuantizeSpec, Shards
from jax_sgmm._src.core.tiles import TILE
from jax_sgmm._src.ops import relayout
from jax_sgmm._src.ops.shards import has_shared_scales, quantize_shard
from jax_sgmm._src.transforms import primitive
from jax_sgmm._src.transforms.fused import fused
from jax_sgmm._src.transforms.operation import Labels, Operation, Result, Split

_gemm_p = primitive.define("jax_sgmm_product")


class Mode(enum.Enum):
    """Which GEMM; the value is the label that it contracts."""

    FORWARD = "k"
    DGRAD = "n"
    WGRAD = "m"


def _operand_labels(operand: Operand, labels: list[str], groups: int) -> list[str]:
    """The labels of an operand's leaves, given those of its data."""
    leaves = [" ".join(labels)]
    names = [label.rstrip("!") for label in labels]
    if operand.scale is not None:
        assert operand.block is not None
        blocks = zip(names[-2:], operand.block, operand.scale.shape[-2:], strict=True)
        # One scale for a whole axis serves every shard of it.
        units = [
            f"{n}/{unit}" if unit and (size > 1 or n == "m") else "_" for n, unit, size in blocks
        ]
        leaves.append(" ".join(names[:-2] + units))
    if operand.group_scale is not None:
        count, rows = operand.group_scale.shape
        per_group = count == groups and len(labels) == 3
        per_row = rows == operand.data.shape[-2]
        leaves.append(f"{'g' if per_group else '_'} {names[-2] if per_row else '_'}")
    return leaves


def _features(operand: Operand) -> int:
    """The length of the axis that a K-grouped GEMM does not contract."""
    return operand.data.shape[0 if operand.layout in (Layout.K_MAJOR, Layout.SWIZZLED) else 1]


@dataclasses.dataclass(frozen=True)
class Gemm(Operation[GemmInputs]):
    """One grouped GEMM. `(a, b)` is `(x, w)` forward, `(dy, w)` in dgrad, `(x, dy)` in wgrad.

    The layout of weights refers to `k` in every mode: `MN_MAJOR` is `[g, k, n]`, which if quantized
    has its scales along `n`. In wgrad an operand is tiled, plain `[m, _]` or quantized `[_, m]`.
    """

    mode: Mode
    spec: GemmSpec
    formats: TrainingFormats | None = None
    frozen: bool = False  # the weights are used as they are, even if plain
    unreduced: frozenset[str] = frozenset()  # mesh axes over which `dw` need not be added up
    shards: Shards = dataclasses.field(default_factory=Shards)
    transposed: bool = False  # wgrad gives `[g, n, k]`, and takes no bias

    def __call__(
        self,
        a: Operand,
        b: Operand,
        bounds: jax.Array,
        *,
        batched: bool = False,
        like: jax.core.ShapedArray | None = None,
        **optional: jax.Array | None,
    ) -> jax.Array:
        """Multiply. `optional` has the other `GemmInputs`; for the rest see `primitive.apply`."""
        # XLA's partitioner, which takes over beside Auto axes, knows no partial sums.
        gemm = self
        if self.unreduced and meshes.mesh_of((a, b)).auto_axes:
            gemm = dataclasses.replace(self, unreduced=frozenset())
        inputs = GemmInputs(a, b, bounds, **optional)
        if Layout.SWIZZLED in (a.layout, b.layout):
            definition = functools.partial(self._unswizzled, like=like)
            return fused(self.scope, definition, functools.partial(self.run, cuda, {}), inputs)
        return primitive.apply(_gemm_p, gemm, inputs, batched=batched, like=like)

    def _unswizzled(self, inputs: GemmInputs, like: jax.core.ShapedArray | None) -> jax.Array:
        """The primitive has no labels for swizzled operands, so this is their definition."""
        a, b = (swizzle.unswizzled(x, inputs.bounds, self.mode is Mode.WGRAD) for x in inputs[:2])
        return self(**inputs._replace(a=a, b=b)._asdict(), like=like)

    def is_block_scaled(self, inputs: GemmInputs, spec: GemmSpec) -> bool:
        """Whether this GPU multiplies the operands, once quantized, on a block-scaled kernel."""
        a, b, pair, capability = inputs.a, inputs.b, self.format_pair, cuda.target_capability()
        if pair is None or not cuda.has_blackwell_gemms(capability):
            return False
        *_, rows, columns = self.results(inputs).shape
        if self.mode is Mode.WGRAD:
            layout, shapes = Layout.TILED, ((1, rows, TILE), (1, columns, TILE))
            is_along_k = all(x.is_plain or x.layout is layout for x in (a, b))
        else:
            k = a.data.shape[1]
            layout, shapes = Layout.K_MAJOR, ((1, rows, k), (len(b.data), columns, k))
            is_along_k = b.is_plain or self._data_labels(a, b)[1][-1] == self.mode.value
        formats = a.format or pair.a, b.format if self.frozen else b.format or pair.b
        left, right = (
            operands.type_of(*each, BF16, layout) for each in zip(formats, shapes, strict=True)
        )
        request = cuda.Request.of(self.mode is not Mode.WGRAD, spec, capability)
        return is_along_k and cuda.choose_block_scaled(left, right, request) is not None

    def __repr__(self) -> str:
        return f"{self.scope}({self.formats.name if self.formats else None})"

    @property
    def scope(self) -> str:
        return self.mode.name.lower()

    @property
    def couples_rows(self) -> bool:
        pair = self.format_pair
        return pair is not None and pair.a.has_group_scale

    def unreduced_axes(self, split: Split) -> frozenset[str]:
        return self.unreduced & frozenset(split.get(self.mode.value, ()))

    @property
    def format_pair(self) -> FormatPair | None:
        if self.formats is None:
            return None
        _, forward, dgrad, wgrad = self.formats
        return {Mode.FORWARD: forward, Mode.DGRAD: dgrad, Mode.WGRAD: wgrad}[self.mode]

    def _data_labels(self, a: Operand, b: Operand) -> list[list[str]]:
        if self.mode is not Mode.WGRAD:
            weights = ["g", "n", "k"] if b.layout is Layout.K_MAJOR else ["g", "k", "n"]
            return [["m", self.mode.value], weights]
        m = "m!" if Layout.TILED in (a.layout, b.layout) else "m"
        return [
            {Layout.TILED: ["_", f, "_"], Layout.MN_MAJOR: [m, f]}.get(x.layout, [f, m])
            for x, f in ((a, "k"), (b, "n"))
        ]

    def labels(self, inputs: GemmInputs) -> Labels:
        a, b, groups = inputs.a, inputs.b, inputs.bounds.shape[0]
        of_a, of_b = self._data_labels(a, b)
        one_tiled = (a.layout is Layout.TILED) != (b.layout is Layout.TILED)
        return {
            "a": _operand_labels(a, of_a, groups),
            "b": _operand_labels(b, of_b, groups),
            "bounds": "g! edge!" if one_tiled else "g edge!",
            "bias": "g n",
            "add_to": self.results(inputs).labels,
            "sharded_like": self.results(inputs).labels
            if self.mode is Mode.WGRAD
            else " ".join(of_b),
        }

    def results(self, inputs: GemmInputs) -> Result:
        a, b = inputs.a, inputs.b
        if self.mode is Mode.WGRAD:
            shape = (inputs.bounds.shape[0], *map(_features, swap_if(self.transposed, a, b)))
            return Result(shape, self.spec.out_dtype, "g n k" if self.transposed else "g k n")
        kept = "n" if self.mode is Mode.FORWARD else "k"
        columns = b.data.shape[self._data_labels(a, b)[1].index(kept)]
        return Result((a.data.shape[0], columns), self.spec.out_dtype, f"m {kept}")

    def run(self, backend: Backend, split: Split, inputs: GemmInputs) -> jax.Array:
        a, b, bounds, bias = inputs.a, inputs.b, inputs.bounds, inputs.bias
        spec, partial_sums = self.spec, split.get(self.mode.value, ())
        partial_sums = tuple(axis for axis in partial_sums if axis not in self.unreduced)
        other_groups = () if self.mode is Mode.WGRAD else split.get("g", ())
        empty = a.data.size == 0 or b.data.size == 0 or bounds.size == 0
        # What is added to must be added once, after any collective.
        adds_last = inputs.add_to is not None and bool(partial_sums or other_groups or empty)
        if partial_sums or adds_last:
            spec = spec._replace(out_dtype=np.promote_types(spec.out_dtype, F32))
        if partial_sums and bias is not None:
            bias = jnp.where(lax.axis_index(partial_sums) == 0, bias, 0)
        local = inputs._replace(bias=bias, add_to=None if adds_last else inputs.add_to)
        if other_groups:
            spec = spec._replace(zero_padding=True)
        if empty:
            result = self._bias_alone(self.results(inputs).shape, bounds, bias)
        elif self.mode is Mode.WGRAD:
            result = self._k_grouped(backend, split, local, spec)
        else:
            result = self._m_grouped(backend, split, local, spec)
        if partial_sums or other_groups:
            result = lax.psum(result, partial_sums + other_groups)
        if adds_last and inputs.add_to is not None:
            result = result.astype(spec.out_dtype) + inputs.add_to.astype(spec.out_dtype)
        return result.astype(self.spec.out_dtype)

    def _bias_alone(
        self, shape: tuple[int, ...], bounds: jax.Array, bias: jax.Array | None
    ) -> jax.Array:
        if bias is None or bias.size == 0:
            return jnp.zeros(shape, self.spec.out_dtype)
        if self.mode is Mode.WGRAD:
            return jnp.broadcast_to(bias[:, None], shape)
        return tiles.spread(bias, bounds, shape[0])

    def _quantize(
        self,
        backend: Backend,
        split: Split,
        x: Operand,
        side: int,
        labels: list[str],
        bounds: jax.Array | None,
        may_swizzle: bool = False,
    ) -> Operand:
        """Quantize a plain operand along the contracted axis, if the recipe applies to it."""
        pair = self.format_pair
        if pair is None or not x.is_plain or (side == 1 and self.frozen):
            return x
        rows, columns = (label.rstrip("!") for label in labels[-2:])
        fmt, rowwise = pair[side], columns == self.mode.value
        spec = QuantizeSpec(fmt if rowwise else None, None if rowwise else fmt, zero_padding=False)
        along_rows, along_columns = (
            split.get(label, ()) + getattr(self.shards, label) for label in (rows, columns)
        )
        axes = (along_rows, along_columns)
        if may_swizzle and x.data.dtype == BF16 and x.data.shape[1] % 16 == 0:
            spec = spec._replace(swizzled=not has_shared_scales(spec, axes))
        with jax.named_scope("quantize"):
            result = quantize_shard(backend, axes, QuantizeInputs(x.data, bounds=bounds), spec)
        parts = result.rowwise or result.columnwise
        assert parts is not None
        if bounds is None:
            return operands.from_stack(parts, fmt)
        x = operands.from_rows(parts, fmt, bounds) if rowwise else operands.from_tiles(parts, fmt)
        return swizzle.marked(x) if spec.swizzled else x

    def _m_grouped(
        self, backend: Backend, split: Split, inputs: GemmInputs, spec: GemmSpec
    ) -> jax.Array:
        a, b, bounds = inputs.a, inputs.b, inputs.bounds
        of_a, of_b = self._data_labels(a, b)
        may_swizzle = backend is cuda and self.is_block_scaled(inputs, spec)
        a = self._quantize(backend, split, a, 0, of_a, bounds, may_swizzle)
        layout = Layout.K_MAJOR if of_b[-1] == self.mode.value else Layout.MN_MAJOR
        b = self._quantize(backend, split, dataclasses.replace(b, layout=layout), 1, of_b, None)
        if b.layout is Layout.MN_MAJOR and not b.is_plain:
            if (product := backend.transposed_gemm(inputs._replace(a=a, b=b), spec)) is not None:
                return product
            b = relayout.contract_rows(b)
            # Sixteen bits of a quantized weight's value are enough, unless it meets float32.
            keeps_all = spec.full_precision and F32 in (a.data.dtype, spec.out_dtype)
            spec = spec._replace(full_precision=keeps_all, internal=True)
        return backend.m_grouped_gemm(inputs._replace(a=a, b=b), spec)

    def _k_grouped(
        self, backend: Backend, split: Split, inputs: GemmInputs, spec: GemmSpec
    ) -> jax.Array:
        a, b, bounds = inputs.a, inputs.b, inputs.bounds
        if "g" in split and a.layout is b.layout is Layout.TILED:
            # Tiles were placed by the global group number, which the backend does not see.
            bounds += TILE * len(bounds) * lax.axis_index(split["g"])
        of_a, of_b = self._data_labels(a, b)
        may_swizzle = backend is cuda and self.is_block_scaled(inputs, spec)
        a = self._quantize(backend, split, a, 0, of_a, bounds, may_swizzle)
        b = self._quantize(backend, split, b, 1, of_b, bounds, may_swizzle)
        a, b = (relayout.split_by_groups(x, bounds) for x in swap_if(self.transposed, a, b))
        return backend.k_grouped_gemm(inputs._replace(a=a, b=b, bounds=bounds), spec)

    def _derivative(
        self, mode: Mode, dtype: np.dtype, unreduced: frozenset[str] = frozenset()
    ) -> "Gemm":
        spec = self.spec._replace(out_dtype=dtype, zero_padding=True)
        frozen = self.frozen and mode is not Mode.WGRAD
        transposed = self.transposed and mode is Mode.WGRAD
        return Gemm(mode, spec, self.formats, frozen, unreduced, self.shards, transposed)

    def jvp(self, inputs: GemmInputs, tangents: GemmInputs) -> tuple[jax.Array, jax.Array]:
        a, b, bounds = inputs.a, inputs.b, inputs.bounds
        a_dot, b_dot, bias_dot = tangents.a, tangents.b, tangents.bias
        # Callers let no tangent reach a quantized operand.
        assert all(x.is_plain for x, dot in ((a, a_dot), (b, b_dot)) if jax.tree.leaves(dot))
        result = self(**inputs._asdict())
        linear, terms = self._derivative(self.mode, result.dtype, self.unreduced), []
        if jax.tree.leaves(a_dot):
            terms.append(linear(a_dot, b, bounds))
        if jax.tree.leaves(b_dot):
            sharded_like = None if self.mode is Mode.WGRAD else meshes.sharding_hint(b.data)
            terms.append(linear(a, b_dot, bounds, sharded_like=sharded_like))
        if bias_dot is not None:
            terms.append(self._spread_bias(bias_dot, bounds, result))
        if tangents.add_to is not None:
            terms.append(meshes.shard_like(tangents.add_to, jax.typeof(result)))
        return result, functools.reduce(operator.add, terms)

    def _spread_bias(self, bias: jax.Array, bounds: jax.Array, like: jax.Array) -> jax.Array:
        if self.mode is Mode.WGRAD:
            # Broadcast before rounding, so that the transpose adds the rows in float32.
            wide, bias = checks.promote(like.dtype, F32), meshes.untagged(bias)
            return (jnp.zeros_like(like, wide) + bias[:, None].astype(wide)).astype(like.dtype)
        # As a GEMM, because the transpose of a gather would add with atomics.
        ones = Operand(jnp.ones((len(like), 1), like.dtype))
        weights = Operand(bias[:, None], layout=Layout.MN_MAJOR)
        return Gemm(Mode.FORWARD, GemmSpec(like.dtype, internal=True))(
            ones, weights, bounds, like=jax.typeof(like)
        )

    def transpose(
        self, inputs: GemmInputs, cotangent: jax.Array, dtype: np.dtype, unreduced: frozenset[str]
    ) -> jax.Array:
        a, b, bounds = inputs.a, inputs.b, inputs.bounds
        if self.mode is Mode.WGRAD:
            mode, tokens = (Mode.DGRAD, b) if a.data is None else (Mode.FORWARD, a)
            weights = Operand(cotangent, layout=operands.weight_layout(self.transposed))
            return self._derivative(mode, dtype)(Operand(tokens.data), weights, bounds)
        if a.data is None:
            mode = Mode.DGRAD if self.mode is Mode.FORWARD else Mode.FORWARD
            return self._derivative(mode, dtype)(Operand(cotangent), b, bounds)
        pair = [Operand(array, layout=Layout.MN_MAJOR) for array in (a.data, cotangent)]
        x, dy = pair if self.mode is Mode.FORWARD else pair[::-1]
        wgrad = self._derivative(Mode.WGRAD, dtype, unreduced)
        wgrad = dataclasses.replace(wgrad, transposed=b.layout is Layout.K_MAJOR)
        return wgrad(x, dy, bounds, sharded_like=inputs.sharded_like)

    def transpose_shared(
        self, inputs: GemmInputs, cotangent: jax.Array, dtype: np.dtype
    ) -> jax.Array | None:
        """One wgrad for a batch with shared weights, on all its members' rows sorted by group."""
        if self.mode is Mode.WGRAD or inputs.a.data is None or not inputs.a.is_plain:
            return None
        (size, rows, _), groups = inputs.a.data.shape, inputs.bounds.shape[1]
        if export.is_symbolic_dim(size) or not (groups and 0 < size * rows <= checks.MAX_DIMENSION):
            return None
        ids = lax.collapse(routes.ids_of_rows(inputs.bounds, rows), 0, 2)
        order, bounds = xla.sort_by_expert(ids, groups)
        x, dy = (
            meshes.take(lax.collapse(array, 0, 2), order.token_of_row)
            for array in (inputs.a.data, cotangent)
        )
        merged = GemmInputs(Operand(x), inputs.b, bounds)
        return self.transpose(merged, dy, dtype, frozenset())


def sum_groups(value: jax.Array, bounds: jax.Array | None, like: jax.core.ShapedArray) -> jax.Array:
    """Sum each group's rows in a fixed order, giving an array of type `like`."""
    if bounds is None:
        return value.sum(axis=1).astype(like.dtype)
    ones = Operand(jnp.ones((len(value), 1), value.dtype), layout=Layout.MN_MAJOR)
    gemm = Gemm(Mode.WGRAD, GemmSpec(like.dtype, internal=True))
    return gemm(ones, Operand(value, layout=Layout.MN_MAJOR), bounds).squeeze(1)
