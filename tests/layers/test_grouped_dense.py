"""`grouped_dense` and `quantize_weights`."""

import inputs
import jax
import numpy as np
import oracle
import pytest
import training
from checks import assert_groups_close
from harness import assert_same_bits
from inputs import device_sizes
from oracle import BF16, F32, RECIPES
from training import dense_inputs, dense_step, expected_dense, with_gradients

from jax_sgmm import grouped_dense, quantize, quantize_weights

SIZES = device_sizes(37, 0, 130, 1, 100)
SPANS = oracle.group_rows(SIZES, 300)


@pytest.mark.parametrize("recipe", [*RECIPES, None])
@pytest.mark.cpu_every(2)
def test_three_products_and_the_bias(backend, rng, recipe):
    arrays, dy = dense_inputs(rng, SPANS, 300, 200, 136, (BF16, F32), bias=True)
    actual = backend.run(dense_step(recipe), arrays, dy, SIZES, launches=["product"])
    assert actual["y"].dtype == BF16
    training.assert_dtypes_follow(actual, arrays)
    training.assert_step_close(actual, expected_dense(arrays, dy, SPANS, recipe=recipe), SPANS)


@pytest.mark.parametrize("recipe", ["blockwise", None])
@pytest.mark.cpu_every(2)
def test_activations(platform, rng, recipe):
    """The product is exact here, so only the activation and what follows it can differ."""
    arrays = {
        "x": inputs.poisoned(inputs.integers(rng, (300, 72)) / 8, SPANS).astype(BF16),
        "w": inputs.integers(rng, (5, 72, 86)) / 8,
        "bias": inputs.integers(rng, (5, 86)) / 4,
    }
    for activation in platform.sample(oracle.ACTIVATIONS, 2, rng):
        dy = inputs.varied(rng, (300, 43 if oracle.is_gated(activation) else 86), BF16)
        dy = inputs.poisoned(dy, SPANS)
        actual = platform.run(dense_step(recipe, activation=activation), arrays, dy, SIZES)
        expected = expected_dense(arrays, dy, SPANS, recipe=recipe, activation=activation)
        training.assert_step_close(actual, expected, SPANS)


def test_the_product_is_rounded_before_its_activation(backend):
    """289 rounds to 288 in bfloat16, and the square of either is a different bfloat16."""
    x, w = np.ones((4, 16), BF16), np.full((1, 16, 16), 16, BF16)
    bias = np.full((1, 16), 33, F32)
    actual = backend.run(
        lambda x, w, bias: grouped_dense(x, w, [4], bias=bias, activation="srelu"), x, w, bias
    )
    assert (actual == 288**2).all()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.cpu_every(4)
def test_quantize_weights_gives_the_operands_of_both_products(platform, rng, recipe):
    w = inputs.varied(rng, (2, 136, 200), BF16)

    def run(w):
        forward = quantize(w, recipe, axis=-2)
        backward = quantize(w, oracle.backward_recipe(recipe), axis=-1)
        return [
            jax.tree.leaves(pair) for pair in (quantize_weights(w, recipe), (forward, backward))
        ]

    assert_same_bits(*platform.run(run, w, launches=["quantize"]))


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "nvfp4"])
@pytest.mark.cpu_every(2)
def test_w_quantized_replaces_the_weights_but_not_their_gradient(backend, rng, recipe):
    arrays, dy = dense_inputs(rng, SPANS, 300, 136, 72)

    def layer(sizes, source, x, w):
        prepared = quantize_weights(source, recipe)
        return grouped_dense(x, w, sizes, recipe=recipe, w_quantized=prepared)

    unread = arrays | {"w": np.full_like(arrays["w"], np.nan)}
    actual = backend.run(with_gradients(layer), unread, dy, SIZES, arrays["w"])
    training.assert_step_close(actual, expected_dense(arrays, dy, SPANS, recipe=recipe), SPANS)


@pytest.mark.parametrize(
    ("stored_as", "recipe"),
    [
        ("blockwise", "blockwise"),
        ("rowwise", "rowwise"),
        ("tensorwise", "tensorwise"),
        ("mxfp4", None),
        ("nvfp4", "mxfp8"),
    ],
)
@pytest.mark.cpu_every(2)
def test_frozen_quantized_weights(backend, rng, stored_as, recipe):
    arrays, dy = dense_inputs(rng, SPANS, 300, 160, 136, (F32, F32), bias=True)
    frozen, value = inputs.stored_weights(rng, 5, 160, 136, stored_as)
    del arrays["w"]

    def layer(sizes, w, x, bias):
        return grouped_dense(x, w, sizes, bias=bias, recipe=recipe)

    actual = backend.run(with_gradients(layer), arrays, dy, SIZES, frozen, launches=["product"])
    expected = expected_dense(arrays | {"w": value}, dy, SPANS, recipe=recipe, frozen=True)
    training.assert_step_close(actual, expected, SPANS)


def test_group_offset(backend, rng):
    arrays, dy = dense_inputs(rng, SPANS[2:4], 300, 72, 48, bias=True)
    actual = backend.run(dense_step(), arrays, dy, SIZES, np.int32(2), launches=["product"])
    expected = expected_dense(arrays, dy, SPANS[2:4], recipe="blockwise")
    training.assert_step_close(actual, expected, SPANS[2:4])


def test_without_differentiation(backend, rng):
    arrays, _ = dense_inputs(rng, SPANS, 300, 72, 48, bias=True)
    actual = backend.run(lambda a, s: grouped_dense(group_sizes=s, **a), arrays, SIZES)
    assert_groups_close(actual, oracle.dense(spans=SPANS, recipe="blockwise", **arrays)[0], SPANS)
