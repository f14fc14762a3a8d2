"""Input as people write it, and JAX's debugging modes, give the same result as clean input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_equal
from oracle import BF16, F32

from jax_sgmm import grouped_dense, moe_layer, quantize, quantize_weights, scaled_grouped_mm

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
