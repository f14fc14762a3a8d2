"""Which passes of a layer write their results as Blackwell's block-scaled GEMMs read them."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core.formats import BF16
from jax_sgmm._src.core.operands import Layout, Operand, type_of
from jax_sgmm._src.core.specs import GemmInputs
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.layer import Projection, has_adapters
from jax_sgmm._src.layers.rows import Forms
from jax_sgmm._src.layers.weights import operands_of
from jax_sgmm._src.ops import Gemm, GemmStep, Mode

Steps = tuple[GemmStep, ...]


def swizzles(call: Call, up_steps: Steps, down_steps: Steps) -> bool:
    """Whether every GEMM that reads quantized rows is a block-scaled one."""
    _, _, up, down = call.arrays
    if call.obstacle or not cuda.has_blackwell_gemms(call.capability):
        return False
    if call.is_partitioned or call.dtype != BF16 or has_adapters(up + down):
        return False
    if any(size % 16 for w in up + down for size in (call.width, *w.shape[1:])):
        return False
    return all(
        gemm.is_block_scaled(inputs, gemm.spec)
        for projection, steps in ((up, up_steps), (down, down_steps))
        for step in steps
        for gemm, inputs in _with_types(call, step, projection)
        if gemm.format_pair
    )


def swizzled(forms: Forms) -> Forms:
    """`forms` with swizzled results, if one pass of the quantizer can write them so."""
    spec = forms.spec
    if forms.via_plain or spec.plain or not (spec.rowwise or spec.columnwise):
        return forms
    return forms._replace(spec=spec._replace(swizzled=True))


def _with_types(
    call: Call, step: GemmStep, projection: Projection
) -> Iterator[tuple[Gemm, GemmInputs]]:
    """Each GEMM of `step`, with the types of its inputs. Rows are as yet unquantized."""

    def rows(columns: int, layout: Layout = Layout.K_MAJOR) -> Operand:
        return type_of(None, (call.rows, columns), call.dtype, layout)

    bounds = jax.eval_shape(lambda: jnp.zeros((call.arrays.experts, 2), jnp.int32))
    for gemm, weights in zip(step.gemms, projection, strict=False):
        _, k, n = weights.shape
        if gemm.mode is Mode.WGRAD:
            yield gemm, GemmInputs(rows(k, Layout.MN_MAJOR), rows(n, Layout.MN_MAJOR), bounds)
        else:
            is_dgrad = gemm.mode is Mode.DGRAD
            both = jax.eval_shape(lambda w, dgrad=is_dgrad: operands_of(call, w, dgrad), (weights,))
            yield gemm, GemmInputs(rows(n if is_dgrad else k), both[is_dgrad][0], bounds)
