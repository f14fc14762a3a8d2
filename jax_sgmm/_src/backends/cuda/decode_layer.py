"""A whole layer on few tokens as one FFI call of the kernels that stream the weights."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import convert, normalize, rows_of
from jax_sgmm._src.backends.cuda.kernel_choice import (
    Request,
    choose_kernel,
    choose_without_copy,
    named_kernel,
)
from jax_sgmm._src.core import operands
from jax_sgmm._src.core.formats import BF16, E4M3, F32, INT4, unweighted_dtype
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128, MXFP4
from jax_sgmm._src.core.specs import DecodeInputs, DecodeSpec

_STREAMING = Request(True, ffi.LEAST_CAPABILITY, kernel="mma_decode")
# The swapped GEMMs read faster than the streaming ones, but take longer to start.
_LEAST_SWAPPED_ROWS = 64
# For each format of tokens, the weights that Hopper's swapped GEMM takes: element, block and scale.
_SWAPPED = {
    BLOCKWISE_1X128: (MXFP4[:3], (E4M3, (128, 128), F32)),
    None: tuple((INT4, (1, k), BF16) for k in (32, 64, 128)),
}


def streams(rows: Operand, weights: Operand, capability: int | None) -> bool:
    """Whether a GEMM of these types has no better kernel than the streaming one on that GPU."""
    request = Request(True, capability or ffi.LEAST_CAPABILITY)
    return choose_kernel(rows, weights, request).name == _STREAMING.kernel


def can_stream(x: jax.Array, hidden: ShapeDtypeStruct, weights: Sequence[Operand]) -> bool:
    """Whether `decode_layer` takes tokens, hidden rows and weights of these types."""
    if named_kernel() or hidden.shape[1] % 8 or rows_of(weights[-1]) % 8:
        return False
    *up, down = jax.eval_shape(lambda weights: _streamed(x, hidden, weights), weights)
    if down is None or None in up:
        return False
    # Gate and up are read by one loop.
    storage = {(w.data.dtype, w.layout, w.block, w.scale and w.scale.dtype) for w in up}
    return len(storage) == 1


def swaps(
    rows: ShapeDtypeStruct, weights: Sequence[Operand], spec: DecodeSpec, capability: int | None
) -> bool:
    """Whether a layer that `can_stream` takes Hopper's swapped GEMMs in place of streaming ones."""
    if capability != ffi.HOPPER or len(rows) < _LEAST_SWAPPED_ROWS or spec.activation is None:
        return False
    if not rows.dtype == spec.out_dtype == BF16:
        return False
    pair = spec.formats and spec.formats.forward
    takes = _SWAPPED.get(pair.a if pair else None, ())
    # A panel of up's columns may not start inside a block of scales.
    up_start = rows_of(weights[0]) // 2 if len(weights) == 2 and spec.activation.gated else 0
    if weights[0].block and up_start % weights[0].block[0]:
        return False
    return all(w.format and w.format[:3] in takes and w.group_scale is None for w in weights)


def decode_layer(inputs: DecodeInputs, spec: DecodeSpec) -> jax.Array:
    """See `ops.decode_layer`."""
    x, weights, biases, bounds, ids, router_weights = inputs
    rows, cols = len(x) if ids is None else ids.size, rows_of(weights[-1])
    is_joined = len(weights) == 2 and spec.activation is not None and spec.activation.gated
    hidden = ShapeDtypeStruct((rows, rows_of(weights[0]) // (2 if is_joined else 1)), x.dtype)
    buffers = {"x": x, "bounds": bounds, "ids": ids, "router_weights": router_weights}
    attributes = ffi.activation_attributes(spec.activation)
    names = ("w_in", "w_out") if len(weights) == 2 else ("w_in", "w_up", "w_out")
    for name, operand, bias in zip(names, _streamed(x, hidden, weights), biases, strict=True):
        assert operand is not None
        buffers |= {**ffi.operand_buffers(name, operand), f"{name}_bias": bias}
        attributes |= ffi.operand_attributes(name, operand)
    # The kernels quantize the tokens in blocks of this many elements, or with 0 not at all.
    pair = spec.formats and spec.formats.forward
    attributes["token_block"] = np.int32(pair.a.block[1] or 0 if pair and pair.a.block else 0)

    results = {"out": ShapeDtypeStruct((len(x), cols), spec.out_dtype)}
    attributes["swapped"] = swaps(hidden, weights, spec, ffi.target_capability())
    if attributes["swapped"]:
        sizes = rows, len(weights[0].data), x.shape[1], hidden.shape[1]
        words = ffi.extension().swapped_layer_words(*sizes)
    else:
        words = max(ffi.extension().streamed_scratch_words(*a.shape) for a in (x, hidden))
        results["hidden"] = hidden
    results["scratch"] = ShapeDtypeStruct((words,), jnp.int32)
    if ids is not None:
        results["rows"] = ShapeDtypeStruct((rows, cols), unweighted_dtype(x.dtype))
    return ffi.call(ffi.DECODE_LAYER, buffers, results, attributes)["out"]


def _streamed(
    x: jax.Array, hidden: ShapeDtypeStruct, weights: Sequence[Operand]
) -> list[Operand | None]:
    """Each weight as the kernel reads it, or None if that would take a copy of its elements."""

    def streamed(weight: Operand, k: int) -> Operand | None:
        rows, weight = operands.type_of(None, (1, len(hidden), k), x.dtype), normalize(weight)
        choice = choose_without_copy(rows, weight, _STREAMING)
        return choice and convert(rows, weight, choice.conversions, True)[1]

    return [
        *(streamed(w, x.shape[1]) for w in weights[:-1]),
        streamed(weights[-1], hidden.shape[1]),
    ]
