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
from jax_sgmm._src.ops.quantizer import quantize_forms
from jax_sgmm._src.transforms.composite import composite


def sort_by_expert(ids: jax.Array, experts: int) -> tuple[Routes, jax.Array]:
    """The routes and the group bounds for int32 `ids [T, k]`."""
    twin, kernels = (functools.partial(b.sort_by_expert, experts=experts) for b in (xla, cuda))
    return composite("sort_by_expert", twin, ids, kernels=kernels)


def dispatch(inputs: DispatchInputs, spec: QuantizeSpec) -> QuantizeResult:
    """The forms that `spec` asks for of the tokens' sorted rows, each times its gate if given."""
    if spec.is_empty:
        return QuantizeResult()

    def gather_then_quantize(inputs: DispatchInputs) -> QuantizeResult:
        x, routes, bounds, gates = inputs
        x = dequantize(x, BF16) if isinstance(x, Operand) else x
        rows = meshes.take(x, routes.token_of_row)
        if gates is None:
            return quantize_forms(QuantizeInputs(rows, bounds=bounds), spec)
        weighted = upcast(rows)
        weighted *= at_rows(gates, routes).astype(weighted.dtype)[:, None]
        rounded = QuantizeInputs(weighted.astype(x.dtype), bounds=bounds)
        sums = quantize_forms(rounded._replace(x=weighted), QuantizeSpec(dbias=spec.dbias)).dbias
        return quantize_forms(rounded, spec._replace(dbias=False))._replace(dbias=sums)

    kernels = functools.partial(cuda.dispatch, spec=spec)
    return composite("dispatch", gather_then_quantize, inputs, kernels=kernels)


def combine(rows: jax.Array, routes: Routes, gates: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """Each token's rows, weighted by any `gates [T, k]`, added in float32, in `dtype`."""
    twin, kernels = (functools.partial(b.combine, dtype=dtype) for b in (xla, cuda))
    rows = meshes.replicate(rows)
    return composite("combine", twin, rows, routes.row_of_choice, gates, kernels=kernels)
