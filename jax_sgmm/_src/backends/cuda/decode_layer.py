"""A whole layer on few tokens as one FFI call of the streaming kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import convert, normalize, rows_of
from jax_sgmm._src.backends.cuda.plan import Request, named_kernel, plan_gemm, plan_in_place
from jax_sgmm._src.core.formats import ungated_dtype
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.recipes import BLOCKWISE_1X128, MXFP8
from jax_sgmm._src.core.specs import DecodeInputs, DecodeSpec

_TOKEN_BLOCKS = {None: 0, BLOCKWISE_1X128: 128, MXFP8: 32}  # what the kernels can quantize to
_STREAMING = Request(True, ffi.LEAST_CAPABILITY, "mma_decode")
# With more rows a group, on average, Hopper's own GEMMs make up for the launches around them.
_STREAMED_ROWS = 9


def decode_layer(inputs: DecodeInputs, spec: DecodeSpec) -> jax.Array | None:
    """See `ops.decode_layer`. None if the kernels lack a format, or the tokens are too many."""
    assert ffi.kernels is not None
    x, weights, biases, bounds, ids, gates = inputs
    rows = len(x) if ids is None else ids.size
    is_joined = len(weights) == 2 and spec.activation is not None and spec.activation.gated
    width, cols = rows_of(weights[0]) // (1 + is_joined), rows_of(weights[-1])
    if (
        named_kernel()
        or spec.token_format not in _TOKEN_BLOCKS
        or (ids is not None and rows > ffi.kernels.most_streamed_choices)
        or width % 8
        or cols % 8
    ):
        return None
    hidden = ShapeDtypeStruct((rows, width), x.dtype)
    sources = [x.shape[1]] * (len(weights) - 1) + [width]
    taken = (_streamed(w, x, (1, rows, k)) for w, k in zip(weights, sources, strict=True))
    streamed = [w for w in taken if w is not None]
    if len(streamed) < len(weights) or _storage_of(streamed[0]) != _storage_of(streamed[-2]):
        return None
    if rows > _STREAMED_ROWS * len(weights[0].data) and _has_hopper_kernel(x, rows, weights[0]):
        return None

    buffers: dict[str, Any] = {"x": x, "bounds": bounds, "ids": ids, "gates": gates}
    attributes = ffi.activation_attributes(spec.activation)
    names = ("w_in", "w_out") if len(weights) == 2 else ("w_in", "w_up", "w_out")
    for name, operand, bias in zip(names, streamed, biases, strict=True):
        buffers |= {**ffi.operand_buffers(name, operand), f"{name}_bias": bias}
        attributes |= ffi.operand_attributes(name, operand)
    results = {"hidden": hidden, "out": ShapeDtypeStruct((len(x), cols), x.dtype)}
    words = max(ffi.kernels.streamed_scratch_words(*a.shape) for a in (x, hidden))
    results["scratch"] = ShapeDtypeStruct((words,), jnp.int32)
    if ids is not None:
        results["rows"] = ShapeDtypeStruct((rows, cols), ungated_dtype(x.dtype))
    token_block = np.int32(_TOKEN_BLOCKS[spec.token_format])
    return ffi.call(ffi.DECODE_LAYER, buffers, results, token_block=token_block, **attributes)[
        "out"
    ]


def _streamed(weight: Operand, x: jax.Array, shape: tuple[int, int, int]) -> Operand | None:
    """`weight` as the kernel takes it against rows like `x` of `shape`, or None if it does not."""
    tokens, weight = Operand(jnp.zeros(shape, x.dtype)), normalize(weight)
    plan = plan_in_place(tokens, weight, _STREAMING)
    return plan and convert(tokens, weight, plan.conversions, True)[1]


def _has_hopper_kernel(x: jax.Array, rows: int, weight: Operand) -> bool:
    request = Request(True, ffi.target_capability() or ffi.LEAST_CAPABILITY)
    tokens = Operand(jnp.zeros((rows, x.shape[1]), x.dtype))
    return plan_gemm(tokens, weight, request).kernel != _STREAMING.kernel


def _storage_of(weight: Operand) -> tuple[Any, ...]:
    """What gate and up must have in common."""
    scale_dtype = None if weight.scale is None else weight.scale.dtype
    return weight.data.dtype, weight.layout, weight.block, scale_dtype
