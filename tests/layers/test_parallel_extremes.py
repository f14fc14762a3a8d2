"""Values that are harmless on one device stay so on a mesh: NaN beside them, and large parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import training
from checks import assert_equal
from jax.sharding import PartitionSpec as P
from layouts import compile_step
from oracle import F16, F32
from sharded import make_mesh, run_sharded

from jax_sgmm import Parallel, moe_mlp

EXCHANGED = Parallel(tokens="a", experts="a")


def test_a_nan_stays_with_its_expert_and_its_token(backend, rng):
    """Expert 3 is idle and has a NaN bias. Token 0, whose `dy` is NaN, alone takes expert 2."""
    arrays, dy, ids = training.layer_inputs(rng, 16, 2, 4, 32, 16)
    ids = np.where(ids > 1, -1, ids)
    ids[0] = 2, -1
    expected = training.expected_layer(arrays, dy, ids)
    arrays["b_out"][3], dy[0] = np.nan, np.nan
    devices = [backend.device] if backend.on_gpu else None
    actual = compile_step("auto", EXCHANGED, {"a": 1 if devices else 2}, arrays, dy, devices)(ids)
    for name, value in actual.items():
        kept = (
            slice(1, None) if name in ("x", "gates") else slice(None) if name == "y" else [0, 1, 3]
        )
        training.assert_step_within({name: value[kept]}, {name: expected[name][kept]}, 0.1)


def cancelling_layer():
    """Two experts, or two halves of a width, whose parts of `y` and `dx` are 80,000 and -80,000."""
    signs = np.array([1, -1], F16)
    return {
        "x": np.ones((2, 1), F16),
        "gates": np.full((2, 2), 2, F32),
        "w_in": np.full((2, 1, 2), 100, F16),
        "w_out": (200 * signs[:, None, None] * np.ones((2, 2, 1))).astype(F16),
    }


@pytest.mark.parametrize(
    ("way", "parallel"),
    [
        ("auto", EXCHANGED),
        ("shard_map", Parallel(tokens="a", experts="a", exchange="all_to_all")),
        ("shard_map", Parallel(experts="a")),
        ("auto", Parallel(tokens="a", capacity_factor=0.5)),
        ("typed", Parallel(width="a")),
    ],
    ids=["all-gather", "all-to-all", "shared tokens", "rounds", "width"],
)
def test_float16_parts_may_overflow_where_their_sum_does_not(cpu, way, parallel):
    arrays, dy, ids = cancelling_layer(), np.ones((2, 1), F16), np.array([[0, 1]] * 2, np.int32)
    if parallel.width:
        arrays["w_out"] = arrays["w_out"].swapaxes(0, 1)
    actual = compile_step(way, parallel, {"a": 2}, arrays, dy, recipe=None, activation="relu")(ids)
    for name in ("y", "x"):
        assert actual[name].dtype == F16
        assert_equal(actual[name], 0)


def test_float16_parts_of_sorted_rows_and_of_a_weight_gradient(cpu):
    """Each half of the width gives 80,000 of `y` and `dx`, and each half of the rows of `dw`."""
    x, dy = np.ones((2, 1), F16), np.array([[1], [-1]], F16)
    w_in, w_out = np.full((1, 1, 4), 200, F16), np.array([[[200], [200], [-200], [-200]]], F16)

    def step(x, w_in, w_out, dy):
        def layer(*arrays):
            return moe_mlp(*arrays, jnp.array([2]), activation="relu", recipe=None)

        y, backward = jax.vjp(layer, x, w_in, w_out)
        return y, *backward(dy)

    mesh = make_mesh("explicit", a=2, b=2)
    specs = P("a"), P(None, None, "b"), P(None, "b"), P("a")
    for result in run_sharded(step, mesh, specs, (x, w_in, w_out, dy))[0]:
        assert_equal(np.asarray(result), 0)
    specs = P("a"), P(), P(), P("a")
    big = np.full((2, 1), 400, F16), w_in / 200, w_out, dy
    assert_equal(np.asarray(run_sharded(step, mesh, specs, big)[0][2]), 0)
