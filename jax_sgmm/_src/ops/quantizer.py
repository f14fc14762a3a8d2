"""The primitive that applies an activation or its derivative, sums and quantizes, in one pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sgmm._src.backends import cuda, xla
from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core import activation_math, meshes, operands, swizzle, tiles
from jax_sgmm._src.core.formats import F32, Format
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.operands import Operand, Parts
from jax_sgmm._src.core.specs import QuantizeInputs, QuantizeResult, QuantizeSpec
from jax_sgmm._src.core.tiles import TILE
from jax_sgmm._src.ops.gemm import sum_groups
from jax_sgmm._src.ops.shards import has_shared_scales, quantize_shard
from jax_sgmm._src.transforms import primitive
from jax_sgmm._src.transforms.fused import fused
from jax_sgmm._src.transforms.operation import Labels, Operation, Result, Split

NOT_DIFFERENTIABLE = (
    "cannot differentiate through quantization, since an FP8 cotangent would underflow. Pass "
    "differentiable=True to quantize for a straight-through gradient, apply "
    "jax.lax.stop_gradient to its input, or use grouped_dense, moe_mlp or ragged_dot. Of those, "
    "only ragged_dot has higher derivatives when a recipe is given."
)

_quantize_p = primitive.define("jax_sgmm_quantize")


def quantize(
    inputs: QuantizeInputs,
    spec: QuantizeSpec,
) -> QuantizeResult:
    """`Backend.quantize` under any transformation. Only `plain` and `dbias` have derivatives."""
    return primitive.apply(_quantize_p, Quantize(spec), inputs)


def quantize_across(
    inputs: QuantizeInputs, spec: QuantizeSpec, split: tuple[Axes, Axes]
) -> QuantizeResult:
    """`quantize` inside `shard_map`, with the scales of the whole array that `split` cuts."""
    if has_shared_scales(spec, split):
        return xla.quantize(inputs, spec, split=split)
    return quantize(inputs, spec)


def quantize_forms(inputs: QuantizeInputs, spec: QuantizeSpec) -> QuantizeResult:
    """`quantize`, without a pass for nothing. With no activation, `plain` is `x` as it is."""
    if spec.swizzled:
        definition, launch = (
            functools.partial(f, spec=spec) for f in (quantize_unfused, cuda.quantize)
        )
        return fused("quantize_swizzled", definition, launch, inputs)
    as_it_is = spec.plain and spec.activation is None
    spec = spec._replace(plain=spec.plain and not as_it_is)
    result = QuantizeResult() if spec.is_empty else quantize(inputs, spec)
    return result._replace(plain=inputs.x) if as_it_is else result


def quantize_unfused(inputs: QuantizeInputs, spec: QuantizeSpec) -> QuantizeResult:
    """`quantize_forms`, in which plain JAX does any swizzling."""
    result = quantize_forms(inputs, spec._replace(swizzled=False))
    if inputs.bounds is None or not spec.swizzled:
        return result
    return swizzle.swizzled_result(result, spec, inputs.bounds)


def quantize_tokens(x: jax.Array, fmt: Format) -> Operand:
    """A matrix with no groups, quantized along its rows."""
    parts = quantize(QuantizeInputs(x[None]), QuantizeSpec(fmt)).rowwise
    return operands.from_rows(jax.tree.map(lambda stack: stack[0], parts), fmt, None)


def _parts(fmt: Format, shape: tuple[int, ...], labels: list[str], groups: Result) -> Parts:
    """The types of a result that is quantized along the last axis of `shape`."""
    scale = None
    if fmt.block is not None:
        r, k = fmt.block
        assert fmt.scale_dtype is not None
        units = [f"{labels[-2]}/{r}", f"{labels[-1]}/{k}" if k else "_"]
        scale = Result(fmt.scale_shape(shape), fmt.scale_dtype, " ".join(labels[:-2] + units))
    data: Any = Result(shape, fmt.element, " ".join(labels))
    return Parts(data, scale, groups if fmt.has_group_scale else None)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Quantize(Operation[QuantizeInputs]):
    """One pass over `x`, which gives the results that `spec` asks for."""

    spec: QuantizeSpec

    @property
    def scope(self) -> str:
        return "quantize" if self.spec.rowwise or self.spec.columnwise else "activation_or_dbias"

    def _joins_halves(self, up: jax.Array | None) -> bool:
        return self.spec.activation is not None and self.spec.activation.gated and up is None

    def _value_labels(self, up: jax.Array | None, bounds: jax.Array | None) -> list[str]:
        # A shard of `[p | q]` would not hold both halves. And the shards' columnwise tiles, put end
        # to end, are not the tiles of the whole matrix.
        columns = "_" if self._joins_halves(up) else "c"
        if bounds is None:
            return ["g", "r", columns]
        return ["m!" if self.spec.columnwise else "m", columns]

    def labels(self, inputs: QuantizeInputs) -> Labels:
        value = " ".join(self._value_labels(inputs.up, inputs.bounds))
        return {"x": value, "up": value, "dy": value, "bounds": "g! edge!"}

    def results(self, inputs: QuantizeInputs) -> QuantizeResult:
        x, up, dy, bounds = inputs.x, inputs.up, inputs.dy, inputs.bounds
        spec, labels = self.spec, self._value_labels(up, bounds)
        labels[0] = labels[0].rstrip("!")
        columns = x.shape[-1] // 2 if self._joins_halves(up) and dy is None else x.shape[-1]
        shape, count = (*x.shape[:-1], columns), (x if bounds is None else bounds).shape[0]
        groups = Result((count,), F32, "g")
        rowwise = spec.rowwise and _parts(spec.rowwise, shape, labels, groups)
        columnwise = spec.columnwise and self._columnwise_parts(
            spec.columnwise, shape, labels, groups
        )
        plain = Result(shape, x.dtype, " ".join(labels))
        dbias = Result((count, columns), np.promote_types(x.dtype, F32), f"g {labels[-1]}")
        return QuantizeResult(
            rowwise,
            columnwise,
            plain if spec.plain else None,  # type: ignore[arg-type]
            dbias if spec.dbias else None,  # type: ignore[arg-type]
        )

    @staticmethod
    def _columnwise_parts(
        fmt: Format, shape: tuple[int, ...], labels: list[str], groups: Result
    ) -> Parts:
        if len(shape) == 3:
            return _parts(fmt, (shape[0], shape[2], shape[1]), ["g", labels[2], "r"], groups)
        (rows, columns), (count,) = shape, groups.shape
        tiled = (tiles.tile_count(rows, count), columns, TILE)
        parts = _parts(fmt, tiled, ["_", labels[1], "_"], groups)
        if not fmt.scale_spans_k:
            return parts
        per_group = _parts(fmt, (count, columns, rows), ["g", labels[1], "_"], groups)
        return parts._replace(scale=per_group.scale)

    def run(self, backend: Backend, split: Split, inputs: QuantizeInputs) -> QuantizeResult:
        if inputs.x.size == 0 or (inputs.bounds is not None and inputs.bounds.size == 0):
            return self._without_elements(self.results(inputs))
        rows = split.get("m", split.get("r", ()))
        result = quantize_shard(backend, (rows, split.get("c", ())), inputs, self.spec)
        if result.dbias is not None and rows:
            return result._replace(dbias=lax.psum(result.dbias, rows))
        return result

    def _without_elements(self, types: QuantizeResult) -> QuantizeResult:
        """Zeros throughout, with the scales that a single zero would get."""
        zero = xla.quantize(
            QuantizeInputs(jnp.zeros((1, 1, 1), F32)), self.spec._replace(activation=None)
        )
        return jax.tree.map(
            lambda value, result: jnp.full(result.shape, value.reshape(()), result.dtype),
            zero,
            types,
        )

    def jvp(
        self, inputs: QuantizeInputs, tangents: QuantizeInputs
    ) -> tuple[QuantizeResult, QuantizeResult]:
        if self.spec.rowwise or self.spec.columnwise:
            raise TypeError(NOT_DIFFERENTIABLE)
        inputs, tangents = meshes.untagged((inputs, tangents))
        result, bounds = quantize(inputs, self.spec), inputs.bounds
        arrays = inputs.x, inputs.up, inputs.dy

        def live(array: jax.Array | None) -> Any:
            return array if array is None or bounds is None else tiles.zero_dead_rows(array, bounds)

        pairs = zip(arrays, (tangents.x, tangents.up, tangents.dy), strict=True)
        dots = [jnp.zeros_like(x) if dot is None and x is not None else dot for x, dot in pairs]
        dot = live(self._value_tangent(tuple(map(live, arrays)), tuple(map(live, dots))))
        plain = dot.astype(inputs.x.dtype) if self.spec.plain else None
        dbias = None if result.dbias is None else sum_groups(dot, bounds, jax.typeof(result.dbias))
        return result, QuantizeResult(plain=plain, dbias=dbias)

    def _value_tangent(self, inputs: tuple[Any, ...], dots: tuple[Any, ...]) -> jax.Array:
        activation, half, (x, up, dy) = self.spec.activation, self.spec.half, inputs
        if activation is None or dy is not None:
            value = functools.partial(activation_math.fused_value, activation, half=half)
            return jax.jvp(value, inputs, dots)[1]
        # The slopes are taken as defined, since JAX would halve them at a kink.
        if not activation.gated:
            return activation_math.input_gradient(activation, x, dots[0])
        gate_dot, up_dot = jnp.split(dots[0], 2, axis=-1) if up is None else dots[:2]
        through_gate = activation_math.input_gradient(activation, x, gate_dot, up, "gate")
        return through_gate + activation_math.input_gradient(activation, x, up_dot, up, "up")
