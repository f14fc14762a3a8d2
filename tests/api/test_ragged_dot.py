"""`ragged_dot` and its gradients."""

import inputs
import jax
import numpy as np
import oracle
import pytest
import training
from checks import assert_equal, assert_groups_close, assert_within
from inputs import device_sizes
from oracle import BF16, F16, F32, F64, RECIPES
from training import dense_inputs, expected_dense, ragged_dot_step

from jax_sgmm import ragged_dot

SIZES = device_sizes(37, 0, 130, 1, 100)
SPANS = oracle.group_rows(SIZES, 300)


@pytest.mark.parametrize("recipe", [*RECIPES, None])
@pytest.mark.parametrize(
    ("dtypes", "k", "n"),
    [((F32, F32), 200, 43), ((BF16, BF16), 256, 384), ((F16, F16), 72, 136)],
    ids=["float32", "bfloat16", "float16"],
)
@pytest.mark.cpu_every(5)
def test_three_products(backend, rng, recipe, dtypes, k, n):
    arrays, dy = dense_inputs(rng, SPANS, 300, k, n, dtypes)
    launches = ["product"] if recipe is None else ["product", "quantize"]
    actual = backend.run(ragged_dot_step(recipe), arrays, dy, SIZES, launches=launches)
    training.assert_dtypes_follow(actual, arrays)
    training.assert_step_close(actual, expected_dense(arrays, dy, SPANS, recipe=recipe), SPANS)


@pytest.mark.parametrize(("recipe", "bound"), [("blockwise", 4e-2), ("tensorwise", 6.2e-2)])
def test_error_against_the_unquantized_products(backend, rng, recipe, bound):
    arrays = {"x": inputs.normal(rng, (300, 256)), "w": inputs.normal(rng, (5, 256, 128))}
    dy = inputs.normal(rng, (300, 128))
    actual = backend.run(ragged_dot_step(recipe), arrays, dy, SIZES, launches=["hopper_fp8"])
    training.assert_step_within(actual, expected_dense(arrays, dy, SPANS), bound)


@pytest.mark.parametrize("recipe", ["blockwise", None])
@pytest.mark.cpu_every(2)
def test_float32_master_weights(backend, rng, recipe):
    arrays, dy = dense_inputs(rng, SPANS, 300, 128, 72, (BF16, F32))
    dy = dy.astype(F32)
    actual = backend.run(ragged_dot_step(recipe), arrays, dy, SIZES, launches=["product"])
    training.assert_dtypes_follow(actual, arrays)
    training.assert_step_close(actual, expected_dense(arrays, dy, SPANS, recipe=recipe), SPANS)


@pytest.mark.parametrize("preferred", [None, F32])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (F16, F16), (F32, F32), (BF16, F32)], ids=str)
def test_result_dtype_is_that_of_lax(dtypes, preferred):
    args = np.ones((8, 4), dtypes[0]), np.ones((2, 4, 3), dtypes[1]), device_sizes(3, 5)
    ours, theirs = (
        jax.eval_shape(lambda *args, dot=dot: dot(*args, preferred_element_type=preferred), *args)
        for dot in (ragged_dot, jax.lax.ragged_dot)
    )
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def test_highest_precision_keeps_float32(backend, rng):
    arrays, dy = dense_inputs(rng, SPANS, 300, 64, 48)
    actual = backend.run(ragged_dot_step(None, precision="highest"), arrays, dy, SIZES)
    training.assert_step_close(actual, expected_dense(arrays, dy, SPANS), SPANS, 3e-6)


def test_float64_without_a_recipe(cpu, rng):
    arrays = {"x": rng.normal(size=(300, 20)), "w": rng.normal(size=(5, 20, 7))}
    dy = rng.normal(size=(300, 7))
    with jax.enable_x64(True):
        actual = cpu.run(ragged_dot_step(None), arrays, dy, SIZES)
    assert {value.dtype for value in actual.values()} == {F64}
    training.assert_step_close(actual, expected_dense(arrays, dy, SPANS), SPANS, 1e-14)


def test_a_tangent_takes_the_format_of_its_operand(backend, rng):
    primal, tangent = (dense_inputs(rng, SPANS, 300, 136, 72)[0] for _ in range(2))

    def push(primal, tangent, sizes):
        return jax.jvp(lambda a: ragged_dot(a["x"], a["w"], sizes), (primal,), (tangent,))[1]

    pairs = [(tangent["x"], primal["w"]), (primal["x"], tangent["w"])]
    expected = sum(oracle.dense(x, w, SPANS, recipe="blockwise")[0] for x, w in pairs)
    assert_groups_close(backend.run(push, primal, tangent, SIZES), expected, SPANS)


@pytest.mark.parametrize("offset", [2, np.int64(2), np.array([2], np.uint8)], ids=repr)
def test_offsets_of_any_integer_type(platform, rng, offset):
    x, w = inputs.integers(rng, (300, 16)), inputs.integers(rng, (2, 16, 8))
    actual = platform.run(lambda x, w: ragged_dot(x, w, list(SIZES), group_offset=offset), x, w)
    assert_equal(actual, oracle.dense(x, w, SPANS[2:4])[0])


def test_eager_calls_equal_jitted_ones(platform, rng):
    x, w = inputs.normal(rng, (300, 32)), inputs.normal(rng, (5, 32, 16))
    eager = np.asarray(ragged_dot(x, w, SIZES.tolist()))
    assert_equal(eager, platform.run(ragged_dot, x, w, SIZES))
    assert_within(eager, oracle.dense(x, w, SPANS, recipe="blockwise")[0], 1e-3)


@pytest.mark.parametrize(
    ("rows", "k", "n", "sizes"),
    [(1, 1, 1, (1,)), (6, 0, 4, (2, 3)), (6, 4, 0, (2, 3)), (6, 4, 3, ()), (0, 4, 3, (0, 0))],
)
def test_dimensions_of_zero_and_one(backend, rng, rows, k, n, sizes):
    arrays = {"x": inputs.integers(rng, (rows, k)), "w": inputs.integers(rng, (len(sizes), k, n))}
    dy = inputs.integers(rng, (rows, n))
    actual = backend.run(ragged_dot_step(), arrays, dy, device_sizes(*sizes))
    training.assert_step_within(
        actual, expected_dense(arrays, dy, oracle.group_rows(sizes, rows)), 0
    )


def test_reduction_order_is_that_of_lax(cpu):
    x, w = np.ones((3, 4), np.float32), np.ones((2, 4, 8), np.float32)
    for order in (None, "unordered"):
        assert ragged_dot(x, w, [1, 1], reduction_order=order)[:, 0].tolist() == [4, 4, 0]
    with pytest.raises(ValueError, match="reduction_order"):
        ragged_dot(x, w, [1, 1], reduction_order="linear")
