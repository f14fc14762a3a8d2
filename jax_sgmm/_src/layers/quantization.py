"""Quantizing an array into `Quantized` containers."""

import functools

import jax
from jax import lax

from jax_sgmm._src import ops
from jax_sgmm._src.container import Quantized, Structure
from jax_sgmm._src.core import groups
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.specs import QuantizeInputs, QuantizeSpec


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def run_quantize(
    x: jax.Array,
    dy: jax.Array | None,
    sizes: jax.Array | None,
    spec: QuantizeSpec,
    directions: tuple[bool, ...],
    differentiable: bool,
) -> tuple[tuple[Quantized, ...], jax.Array | None]:
    rows, lone = len(x), x.ndim == 2 and sizes is None
    bounds = None if sizes is None else groups.bounds_of(sizes, rows)
    sizes = None if bounds is None else bounds[:, 1] - bounds[:, 0]
    if lone:
        x, dy = jax.tree.map(lambda matrix: matrix[None], (x, dy))
    source = lax.stop_gradient(x) if differentiable else x
    result = ops.quantize(QuantizeInputs(source, dy=dy, bounds=bounds), spec)
    value = _unquantized(x, bounds, spec) if differentiable else None

    def package(rowwise: bool) -> Quantized:
        parts: Parts | None = result.rowwise if rowwise else result.columnwise
        fmt = spec.rowwise if rowwise else spec.columnwise
        assert parts is not None and fmt is not None
        leaves = (*parts, sizes, value if rowwise or value is None else value.mT)
        tiled = bounds is not None and not rowwise
        structure = Structure(fmt.block, not rowwise, rows if tiled else None, differentiable)
        quantized = Quantized.tree_unflatten(structure, leaves)
        return jax.tree.map(lambda stack: stack.squeeze(0), quantized) if lone else quantized

    return tuple(map(package, directions)), result.dbias


def _unquantized(x: jax.Array, bounds: jax.Array | None, spec: QuantizeSpec) -> jax.Array:
    """The value before quantization. Only its derivative is used, so `jit` drops this pass."""
    if bounds is None and spec.activation is None:
        return x
    plain = QuantizeSpec(activation=spec.activation, plain=True)
    value = ops.quantize(QuantizeInputs(x, bounds=bounds), plain).plain
    assert value is not None
    return value
