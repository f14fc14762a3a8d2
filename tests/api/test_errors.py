"""Bad input is refused at trace time, with a message that names the argument and what it was."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import BF16, E2M1, E4M3, F32

from jax_sgmm import (
    Quantized,
    grouped_dense,
    moe_layer,
    moe_mlp,
    quantize,
    quantize_grad,
    quantize_weights,
    ragged_dot,
)
from jax_sgmm import scaled_grouped_mm as product
from jax_sgmm._src.core.checks import MAX_DIMENSION, MAX_GROUPS

X, W, SIZES = np.ones((8, 32), F32), np.ones((2, 32, 16), F32), [3, 5]
W_OUT, HALF = np.ones((2, 8, 32), F32), W[..., :8]
DATA, SCALE = np.ones((2, 16, 256), E4M3), np.ones((2, 1, 2), F32)
IDS, GATES = np.zeros((8, 2), np.int32), np.ones((8, 2), F32)

# A call, the words that its message must begin with, then whole words that must follow.
WRONG_VALUES = [
    (lambda: Quantized(DATA[0, 0]), "data", "256"),
    (lambda: Quantized(DATA, SCALE), "scale needs block"),
    (lambda: Quantized(DATA, block=(128, 128)), "block", "without scale"),
    (lambda: Quantized(DATA, SCALE, block=(1, 128)), "scale", "2, 1, 2", "2, 16, 2"),
    (lambda: Quantized(DATA, SCALE, block=(0, 128)), "block", "0"),
    (lambda: Quantized(DATA, group_scale=np.ones(3, F32)), "group_scale", "3"),
    (lambda: Quantized(DATA[0], group_scale=np.ones(2, F32)), "group_scale", "group_sizes"),
    (lambda: Quantized(DATA, group_sizes=SIZES), "group_sizes"),
    (lambda: quantize(X, "fp8"), "recipe", "'fp8'", "blockwise"),
    (lambda: quantize(X[0]), "x", "32"),
    (lambda: quantize(W, "blockwise", SIZES), "group_sizes"),
    (lambda: quantize(W, axis=0), "axis", "0"),
    (lambda: quantize(X, axis=2), "axis", "2"),
    (lambda: quantize(X, axis=(1, -1)), "axis"),
    (lambda: quantize(X, activation="tanh"), "activation", "'tanh'", "swiglu"),
    (lambda: quantize(X[:, :31], activation="swiglu"), "a gated activation", "x has shape (8, 31)"),
    (lambda: quantize(X, "mxfp8", block=(128, 128)), "block", "mxfp8"),
    (lambda: quantize(X, "blockwise", [3, -1]), "group_sizes", "-1"),
    (lambda: quantize(X, "blockwise", np.array([3, 6])), "group_sizes", "9", "8"),
    (lambda: quantize(X, "blockwise", np.array([2**63, 2**63], np.uint64)), "group_sizes"),
    (lambda: quantize(X, "blockwise", [2**70, 1]), "group_sizes", "at most 8"),
    (lambda: quantize(X, "blockwise", [[3, 5]]), "group_sizes", "1, 2"),
    (lambda: quantize_grad(X, activation="gelu"), "activation", "without x"),
    (lambda: quantize_grad(X, x=X), "x", "without activation"),
    (lambda: quantize_grad(X, activation="swiglu", x=X), "dy", "8, 32"),
    (lambda: quantize_weights(X), "w", "8, 32"),
    (lambda: product(X[0], W, SIZES), "a must", "32"),
    (lambda: product(X, W), "a of shape", "need group_sizes"),
    (lambda: product(W.mT, W, SIZES), "a of shape", "no group_sizes"),
    (lambda: product(X[:, :24], W, SIZES), "a has shape (8, 24)", "b has shape (2, 32, 16)"),
    (lambda: product(W.mT[:1], W), "a of shape (1, 16, 32)", "b of shape (2, 32, 16)", "groups"),
    (lambda: product(X, W, [3, 4, 1]), "group_sizes", "group_offset", "3", "2"),
    (lambda: product(quantize(X, axis=0), W, SIZES), "a of shape", "axis=-1"),
    (lambda: product(X, quantize(W), SIZES), "b", "axis=-2"),
    (lambda: product(X.T, quantize(X, "nvfp4", [1, 2, 5], axis=0), SIZES), "group_sizes", "3"),
    (lambda: product(X, W, SIZES, bias=np.ones(16, F32)), "bias", "16", "2, 16"),
    (lambda: product(X.T, X, SIZES, group_offset=0), "group_offset"),
    (lambda: product(X, W, SIZES, group_offset=np.zeros(2, np.int32)), "group_offset", "2"),
    (lambda: ragged_dot(X, W[0], SIZES), "rhs", "32, 16"),
    (lambda: ragged_dot(W, W, SIZES), "lhs", "2, 32, 16"),
    (lambda: ragged_dot(X, W.mT, SIZES), "rhs", "lhs", "8, 32", "2, 16, 32"),
    (lambda: ragged_dot(X, W, [8]), "group_sizes", "1", "2"),
    (lambda: grouped_dense(X, W, SIZES, bias=X), "bias", "8, 32", "2, 16"),
    (
        lambda: grouped_dense(X, W[..., :15], SIZES, activation="geglu"),
        "a gated activation",
        "w has shape (2, 32, 15)",
    ),
    (lambda: grouped_dense(X, W, SIZES, w_quantized=quantize_weights(HALF)), "w_quantized"),
    (lambda: grouped_dense(X, W, SIZES, w_quantized=quantize_weights(W, "nvfp4")), "w_quantized"),
    (lambda: grouped_dense(X, tuple(W), SIZES, activation="geglu"), "w[0]", "32, 16"),
    (lambda: moe_mlp(X, W, W.mT, SIZES), "w_out", "16", "8"),
    (lambda: moe_mlp(X, (HALF, W), W_OUT, SIZES), "w_in"),
    (lambda: moe_mlp(X, (HALF, HALF), W_OUT, SIZES, activation="gelu"), "w_in", "gated"),
    (lambda: moe_mlp(X, (HALF, HALF), W_OUT, SIZES, b_in=W[:, 0]), "w_in", "b_in must", "tuple"),
    (lambda: moe_mlp(X, W, W_OUT, SIZES, b_out=W[:, 0]), "b_out", "2, 32"),
    (lambda: moe_layer(X, IDS[:7], GATES[:7], W, W_OUT), "expert_ids", "7"),
    (lambda: moe_layer(X, IDS, GATES[:, :1], W, W_OUT), "gates", "8, 1"),
]
WRONG_TYPES = [
    (lambda: Quantized(X), "data", "float32", "float8_e4m3fn"),
    (lambda: Quantized(DATA.astype(jnp.float8_e4m3fnuz)), "data", "float8_e4m3fnuz"),
    (lambda: Quantized(DATA, SCALE.astype(np.uint8), block=(128, 128)), "scale", "uint8", "view"),
    (lambda: quantize(IDS), "x", "int32", "bfloat16"),
    (lambda: quantize(X, dtype=BF16), "dtype", "bfloat16", "float8_e5m2"),
    (lambda: quantize(X, dtype=E2M1), "dtype", "float4_e2m1fn"),
    (lambda: quantize(X, activation=jax.nn.gelu), "activation"),
    (lambda: quantize(X, "blockwise", [3.0, 5.0]), "group_sizes", "float64"),
    (lambda: quantize(X, "blockwise", jnp.ones(2, bool)), "group_sizes", "bool"),
    (lambda: product(X.astype(E4M3), W, SIZES), "a is", "float8_e4m3fn"),
    (lambda: product(X, W, SIZES, out_dtype=E4M3), "out_dtype", "float8_e4m3fn"),
    (lambda: product(X, W, SIZES, group_offset=0.5), "group_offset", "float64"),
    (lambda: ragged_dot(X.astype(np.int8), W, SIZES), "lhs", "int8"),
    (lambda: moe_layer(X, GATES, GATES, W, W_OUT), "expert_ids", "float32"),
]


def whole(words):
    return rf"(?<!\w){re.escape(words)}(?!\w)"


def assert_refused(error, call, mentions):
    with pytest.raises(error) as refusal:
        jax.eval_shape(lambda: call())
    message, (subject, *details) = str(refusal.value), mentions
    assert re.match(whole(subject), message), f"{subject!r} does not begin: {message}"
    rest = message.removeprefix(subject)
    assert [words for words in details if not re.search(whole(words), rest)] == [], message


def name_of(case):
    return "-".join(case[1:]).replace(" ", "")


@pytest.mark.parametrize("case", WRONG_VALUES, ids=name_of)
def test_wrong_shapes_and_values(case):
    assert_refused(ValueError, case[0], case[1:])


@pytest.mark.parametrize("case", WRONG_TYPES, ids=name_of)
def test_wrong_types(case):
    assert_refused(TypeError, case[0], case[1:])


def test_float64_needs_no_recipe():
    with jax.enable_x64(True):
        x, w = X.astype(np.float64), W.astype(np.float64)
        assert_refused(TypeError, lambda: ragged_dot(x, w, SIZES), ["lhs", "float64"])


@pytest.mark.parametrize(
    ("limit", "shapes"),
    [
        (MAX_DIMENSION, lambda rows: ((rows, 1), (1, 1, 1))),
        (MAX_DIMENSION, lambda k: ((1, k), (1, k, 1))),
        (MAX_DIMENSION, lambda n: ((1, 1), (1, 1, n))),
        (MAX_GROUPS, lambda groups: ((1, 1), (groups, 1, 1))),
    ],
    ids=["rows", "k", "n", "groups"],
)
@pytest.mark.parametrize("function", [ragged_dot, grouped_dense, product])
def test_one_past_a_limit_is_refused(function, limit, shapes):
    def trace(size):
        x, w = (jax.ShapeDtypeStruct(shape, BF16) for shape in shapes(size))
        result = jax.eval_shape(function, x, w, jax.ShapeDtypeStruct(w.shape[:1], np.int32))
        assert result.shape == (x.shape[0], w.shape[2])

    trace(limit)
    with pytest.raises(ValueError, match=whole(str(limit))):
        trace(limit + 1)
