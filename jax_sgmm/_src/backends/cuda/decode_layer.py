"""A whole layer on few tokens as one FFI call of the kernels that stream the weights."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import Conversion, convert, normalize, rows_of
from jax_sgmm._src.backends.cuda.kernel_choice import (
    Request,
    choose_kernel,
    choose_without_copy,
    named_kernel,
    registry_type,
)
from jax_sgmm._src.core import operands
from jax_sgmm._src.core.formats import BF16, unweighted_dtype
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.specs import DecodeInputs, DecodeKernels, DecodeSpec

_STREAMING = Request(True, ffi.LEAST_CAPABILITY, kernel="mma_decode")
# The swapped GEMMs read faster than the streaming ones, but take longer to start.
_LEAST_SWAPPED_ROWS = 64
# A GEMV reads an expert's weights once for each choice of it, which only few choices can afford.
_MOST_GEMV_CHOICES = 24


def streams(rows: Operand, weights: Operand, capability: int | None) -> bool:
    """Whether a GEMM of these types has no better kernel than the streaming one on that GPU."""
    request = Request(True, capability or ffi.LEAST_CAPABILITY)
    return choose_kernel(rows, weights, request).name == _STREAMING.kernel


def choose_decode_kernels(
    x: jax.Array,
    hidden: ShapeDtypeStruct,
    weights: Sequence[Operand],
    choices: int | None,
    spec: DecodeSpec,
    capability: int | None,
) -> DecodeKernels | None:
    """The kernels with which `decode_layer` takes arrays of these types, or None if it has none.

    `choices` is k, or None if the rows arrive sorted.
    """
    if named_kernel() or hidden.shape[1] % 8 or rows_of(weights[-1]) % 8:
        return None
    *up, down = jax.eval_shape(lambda weights: _streamed(x, hidden, weights), weights)
    if down is None or None in up:
        return None
    # Gate and up are read by one loop.
    if len({(w.data.dtype, w.layout, w.block, w.scale and w.scale.dtype) for w in up}) > 1:
        return None
    if capability == ffi.HOPPER:
        if choices and _suits_gemv(hidden, up[0], down, choices):
            return "gemv"
        if _suits_swapped(hidden, [*up, down], spec):
            return "swapped"
    return "streamed"


def decode_layer(inputs: DecodeInputs, spec: DecodeSpec) -> jax.Array:
    """See `ops.decode_layer`."""
    x, weights, biases, bounds, ids, router_weights = inputs
    rows, cols = len(x) if ids is None else ids.size, rows_of(weights[-1])
    width = rows_of(weights[0]) // (2 if _is_joined(weights, spec) else 1)
    hidden = ShapeDtypeStruct((rows, width), x.dtype)
    buffers = {"x": x, "bounds": bounds, "ids": ids, "router_weights": router_weights}
    attributes = ffi.activation_attributes(spec.activation)
    attributes |= {"kernels": spec.kernels, "token_block": np.int32(_token_block(spec))}
    names = ("w_in", "w_out") if len(weights) == 2 else ("w_in", "w_up", "w_out")
    for name, operand, bias in zip(names, _streamed(x, hidden, weights), biases, strict=True):
        assert operand is not None
        buffers |= {**ffi.operand_buffers(name, operand), f"{name}_bias": bias}
        attributes |= ffi.operand_attributes(name, operand)

    results = {"out": ShapeDtypeStruct((len(x), cols), spec.out_dtype)}
    if spec.kernels == "swapped":
        words = ffi.extension().swapped_layer_words(rows, len(weights[0].data), x.shape[1], width)
    else:
        words = max(ffi.extension().streamed_scratch_words(*a.shape) for a in (x, hidden))
        results["hidden"] = hidden
    if spec.kernels != "gemv":
        results["scratch"] = ShapeDtypeStruct((words,), jnp.int32)
        if ids is not None:
            results["rows"] = ShapeDtypeStruct((rows, cols), unweighted_dtype(x.dtype))
    return ffi.call(ffi.DECODE_LAYER, buffers, results, attributes)["out"]


def _suits_gemv(hidden: ShapeDtypeStruct, up: Operand, down: Operand, choices: int) -> bool:
    # The up projection multiplies one token, and the down projection all its hidden rows.
    return len(hidden) <= _MOST_GEMV_CHOICES and all(
        ffi.extension().gemv_takes(registry_type(weight, Conversion.KEEP), vectors)
        for weight, vectors in ((up, 1), (down, choices))
    )


def _suits_swapped(hidden: ShapeDtypeStruct, weights: Sequence[Operand], spec: DecodeSpec) -> bool:
    if len(hidden) < _LEAST_SWAPPED_ROWS or spec.activation is None:
        return False
    if not hidden.dtype == spec.out_dtype == BF16:
        return False
    # In a joined weight, up's rows start after gate's.
    first_rows = [hidden.shape[1], 0] if _is_joined(weights, spec) else [0] * len(weights)
    takes = functools.partial(ffi.extension().swapped_layer_takes, _token_block(spec))
    return all(
        weight.group_scale is None and takes(registry_type(weight, Conversion.KEEP), first_row)
        for weight, first_row in zip(weights, first_rows, strict=True)
    )


def _is_joined(weights: Sequence[Operand], spec: DecodeSpec) -> bool:
    """Whether one array holds the weights of gate and up."""
    return len(weights) == 2 and spec.activation is not None and spec.activation.gated


def _token_block(spec: DecodeSpec) -> int:
    """The kernels quantize the tokens in blocks of this many elements, or with 0 not at all."""
    pair = spec.formats and spec.formats.forward
    return pair.a.block[1] or 0 if pair and pair.a.block else 0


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
