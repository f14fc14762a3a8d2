"""Input as people write it, and JAX's debugging modes, give the same result as clean input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_equal
from oracle import BF16, E4M3, F32

from jax_sgmm import (
    Quantized,
    grouped_dense,
    interop,
    moe_layer,
    quantize,
    quantize_weights,
    scaled_grouped_mm,
)

pytestmark = pytest.mark.usefixtures("cpu")

X, W = np.ones((4, 2), F32), np.ones((2, 2, 2), F32)
IDS, GATES = np.array([[0], [1], [1], [2]]), np.ones((4, 1), F32)


@pytest.mark.parametrize(
    ("options", "column"),
    [
        ({"group_sizes": [np.int64(1), np.uint64(2)]}, [2, 2, 2, 0]),
        ({"group_offset": 2**70}, [0, 0, 0, 0]),
        ({"bias": [[1, 1], [2, 2]]}, [3, 4, 4, 0]),
        ({"w": list(W)}, [2, 2, 2, 0]),
    ],
    ids=["mixed integers", "huge offset", "whole numbers", "list of matrices"],
)
def test_python_numbers_and_sequences(options, column):
    assert_equal(grouped_dense(**{"x": X, "w": W, "group_sizes": [1, 2], **options})[:, 0], column)


def test_gate_and_up_may_be_a_list():
    listed, paired = (jax.eval_shape(quantize_weights, kind([W, W])) for kind in (list, tuple))
    assert jax.tree.structure(listed) == jax.tree.structure(paired)


def test_numpy_tokens_are_routed_without_jit():
    with jax.disable_jit():
        y = moe_layer(X, IDS, GATES, W, W, activation=None, recipe=None)
    assert_equal(y[:, 0], [4, 4, 4, 0])


def test_implicit_promotion_may_be_forbidden():
    def loss(x):
        y = moe_layer(x, IDS, GATES, W, W, b_in=W[0], activation="relu", recipe="tensorwise")
        columns = quantize(y, "mxfp8", [1, 2], differentiable=True).mT
        return scaled_grouped_mm(W, columns, [1, 2], bias=X[:, 0], out_dtype=F32).sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        dx = jax.jit(jax.grad(loss))(jnp.asarray(X, BF16))
    assert_equal(dx[:, 0], [8, 8, 8, 0])


def test_none_stands_for_the_default_dtype():
    a, b, kind = X.astype(E4M3), W.astype(E4M3), interop.ScalingType.TensorWise
    options = {"offs": [1, 4], "output_dtype": None, "contraction_dim": None}
    y = interop.scaled_grouped_mm(a, b, 1.0, kind, 2.0, kind, **options)
    assert_equal(y, 4)
    assert y.dtype == scaled_grouped_mm(X, W, [1, 3], out_dtype=None).dtype == BF16
    assert Quantized(a).dequantize(None).dtype == F32


def test_a_flax_variable_may_hold_any_weight():
    box = pytest.importorskip("flax.nnx").Variable
    frozen, sizes = box(Quantized(W.astype(E4M3)).mT), box(np.array([1, 3]))
    assert_equal(scaled_grouped_mm(X, frozen, sizes), 2)
    assert_equal(grouped_dense(X, box((frozen, W)), sizes, activation="reglu"), 4)
    assert_equal(grouped_dense(X, box(W), sizes, w_quantized=box(quantize_weights(box(W)))), 2)


def test_messages_name_the_remedy():
    with pytest.raises(ValueError, match=r"'bf16'; pass recipe=None"):
        grouped_dense(X, W, [1, 3], recipe="bf16")
    with pytest.raises(ValueError, match=r"'bf16'; to leave an array unquantized"):
        quantize(X, "bf16")
    with pytest.raises(ValueError, match=r"^w_out .* activation halves the width 2 of w_in"):
        moe_layer(X, IDS, GATES, W, W)


def test_frozen_weights_stay_out_of_the_optimizer():
    optax = pytest.importorskip("optax")
    frozen = interop.from_mxfp4(
        np.full((1, 32, 1, 16), 0x22, np.uint8), np.full((1, 32, 1), 127, np.uint8)
    )
    tree, optimizer = {"experts": frozen, "x": jnp.ones((1, 32))}, optax.sgd(2**-6)

    def loss(tree):
        return grouped_dense(tree["x"], tree["experts"], [1]).sum()

    with pytest.raises(TypeError, match="optimizer's parameters") as refusal:
        jax.grad(loss)(tree)
    assert "stop_gradient" not in str(refusal.value)
    params = {"x": tree["x"]}
    gradients = jax.grad(lambda params, frozen: loss(params | {"experts": frozen}))(params, frozen)
    updates, _ = optimizer.update(gradients, optimizer.init(params))
    assert_equal(loss(tree | optax.apply_updates(params, updates)), 512)
