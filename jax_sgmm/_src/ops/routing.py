"""Moving tokens to their experts and back. Every direction is deterministic."""

import functools

import jax
import numpy as np

from jax_sgmm._src.backends import cuda, xla
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.dequantization import dequantize
from jax_sgmm._src.core.formats import BF16
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.routes import Routes, at_rows
from jax_sgmm._src.core.specs import DispatchInputs, QuantizeInputs, QuantizeResult, QuantizeSpec
from jax_sgmm._src.ops.quantizer import quantize_unfused
from jax_sgmm._src.transforms.fused import fused


def sort_by_expert(ids: jax.Array, experts: int) -> tuple[Routes, jax.Array]:
    """The routes and the group bounds for int32 `ids [T, k]`."""
    twin, kernels = (functools.partial(b.sort_by_expert, experts=experts) for b in (xla, cuda))
    return fused("sort_by_expert", twin, kernels, ids)


def dispatch(inputs: DispatchInputs, spec: QuantizeSpec) -> QuantizeResult:
    """The forms that `spec` asks for of the tokens' sorted rows, times any router weights."""
    if spec.is_empty:
        return QuantizeResult()

    def gather_then_quantize(inputs: DispatchInputs) -> QuantizeResult:
        x, routes, bounds, router_weights = inputs
        x = dequantize(x, BF16) if isinstance(x, Operand) else x
        rows = meshes.take(x, routes.token_of_row)
        if router_weights is None:
            return quantize_unfused(QuantizeInputs(rows, bounds=bounds), spec)
        weighted = upcast(rows)
        weighted *= at_rows(router_weights, routes).astype(weighted.dtype)[:, None]
        rounded = QuantizeInputs(weighted.astype(x.dtype), bounds=bounds)
        sums = quantize_unfused(rounded._replace(x=weighted), QuantizeSpec(dbias=spec.dbias)).dbias
        return quantize_unfused(rounded, spec._replace(dbias=False))._replace(dbias=sums)

    kernels = functools.partial(cuda.dispatch, spec=spec)
    return fused("dispatch", gather_then_quantize, kernels, inputs)


def combine(
    rows: jax.Array, row_of_choice: jax.Array, router_weights: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    """Each token's rows, weighted by any `router_weights [T, k]`, added in float32, in `dtype`."""
    twin, kernels = (functools.partial(b.combine, dtype=dtype) for b in (xla, cuda))
    rows = meshes.replicate(rows)
    return fused("combine", twin, kernels, rows, row_of_choice, router_weights)
