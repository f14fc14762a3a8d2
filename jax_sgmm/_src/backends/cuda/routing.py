"""The router, its load, the sort by expert, the dispatch and the combination as FFI calls."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.quantizer import launch_quantize
from jax_sgmm._src.core.arithmetic import round_up
from jax_sgmm._src.core.dequantization import dequantize
from jax_sgmm._src.core.formats import BF16, F32
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.router import LoadSums, RouterSpec, Scoring
from jax_sgmm._src.core.routes import Routes, at_rows
from jax_sgmm._src.core.specs import DispatchInputs, QuantizeInputs, QuantizeResult, QuantizeSpec

MOST_ROUTED_EXPERTS = 1024


def route(
    logits: jax.Array,
    bias: jax.Array | None,
    expert_ids: jax.Array | None,
    mask: jax.Array | None,
    spec: RouterSpec,
) -> tuple[jax.Array, jax.Array]:
    """See `xla.route`."""
    leading, rows = logits.shape[:-1], logits.reshape(-1, logits.shape[-1])
    operands = {
        "logits": rows,
        "bias": bias,
        "replayed": None if expert_ids is None else expert_ids.reshape(-1, spec.k),
        "mask": None if mask is None else mask.astype(jnp.int32).ravel(),
    }
    choices = spec.k + spec.shared
    results = {
        "ids": ShapeDtypeStruct((len(rows), choices), jnp.int32),
        "router_weights": ShapeDtypeStruct((len(rows), choices), F32),
    }
    attributes = {
        "scoring": spec.scoring,
        "groups": np.int32(spec.groups or 0),
        "top_groups": np.int32(spec.top_groups or 0),
        "group_best": np.int32(spec.group_best),
        "normalize": spec.normalize,
        "scale": np.float32(spec.scale),
        "shared": np.int32(spec.shared),
    }
    ids, weights = ffi.call(ffi.ROUTE, operands, results, attributes).values()
    return ids.reshape(*leading, choices), weights.reshape(*leading, choices)


def load_sums(logits: jax.Array, ids: jax.Array, scoring: Scoring) -> LoadSums:
    """See `xla.load_sums`."""
    leading, rows = logits.shape[:-1], logits.reshape(-1, logits.shape[-1])
    tokens, experts = rows.shape
    results = {
        "counts": ShapeDtypeStruct((experts,), jnp.int32),
        "shares": ShapeDtypeStruct((experts,), F32),
        "live_tokens": ShapeDtypeStruct((1,), jnp.int32),
        "largest": ShapeDtypeStruct((tokens,), F32),
        "inverse": ShapeDtypeStruct((tokens,), F32),
        "slopes": ShapeDtypeStruct((experts,), F32),
        "loss": ShapeDtypeStruct((1,), F32),
        "scratch": ShapeDtypeStruct(
            (ffi.extension().balance_scratch_words(tokens, experts),), jnp.int32
        ),
    }
    operands = {"logits": rows, "ids": ids.reshape(tokens, -1)}
    arrays = ffi.call(ffi.BALANCE, operands, results, {"scoring": scoring})
    counts, shares, live_tokens, largest, inverse, slopes, loss, _ = arrays.values()
    per_token = largest.reshape(leading), inverse.reshape(leading)
    return LoadSums(counts, shares, live_tokens.reshape(()), *per_token, slopes, loss.reshape(()))


def sort_by_expert(ids: jax.Array, experts: int) -> tuple[Routes, jax.Array]:
    """See `ops.sort_by_expert`."""
    shapes = {
        "row_of_choice": ids.shape,
        "choice_of_row": (ids.size,),
        "token_of_row": (ids.size,),
        "bounds": (experts, 2),
        "scratch": (ffi.extension().sort_scratch_words(ids.size, experts),),
    }
    types = {name: ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}
    results = ffi.call(ffi.SORT, {"ids": ids}, types)
    return Routes(*map(results.__getitem__, Routes._fields)), results["bounds"]


def dispatch(inputs: DispatchInputs, spec: QuantizeSpec) -> QuantizeResult:
    """See `ops.dispatch`."""
    x, routes, bounds, router_weights = inputs
    gather = {
        "gather": routes.token_of_row,
        "scatter": routes.row_of_choice,
        "weights": None if router_weights is None else at_rows(router_weights, routes).astype(F32),
    }
    if isinstance(x, Operand) and router_weights is None and _keeps_format(x, spec):
        gather["x_scale"] = x.scale
        x = x.data
    elif isinstance(x, Operand):
        x = dequantize(x, BF16)
    return launch_quantize(QuantizeInputs(x, bounds=bounds), spec, gather)


def _keeps_format(x: Operand, spec: QuantizeSpec) -> bool:
    """Whether `spec` asks only for live rows in the format of `x`, which the kernels then read."""
    formats = {spec.rowwise, spec.columnwise}
    return formats <= {None, x.format} and not (spec.plain or spec.dbias or spec.zero_padding)


def combine(
    rows: jax.Array, row_of_choice: jax.Array, router_weights: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    """See `ops.combine`."""
    cols = rows.shape[1]
    operands = {
        "rows": ffi.pad_axis(rows, 1, round_up(cols, 8)),
        "row_of_choice": row_of_choice,
        "router_weights": None if router_weights is None else router_weights.astype(F32),
    }
    out = ShapeDtypeStruct((len(row_of_choice), round_up(cols, 8)), dtype)
    return ffi.call(ffi.COMBINE, operands, {"out": out})["out"][:, :cols]
