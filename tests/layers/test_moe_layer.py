"""`moe_layer` on one device."""

import inputs
import jax
import numpy as np
import oracle
import pytest
import training
from checks import assert_equal, assert_within
from oracle import BF16, F16, F32
from training import REQUANTIZED_BOUND, expected_layer, layer_step

from jax_sgmm import moe_layer, quantize_weights

TOKENS, EXPERTS, CHOICES = 90, 5, 3


def make_inputs(rng, dtype=F32, tokens=TOKENS, choices=CHOICES):
    x, dy = (inputs.normal(rng, (tokens, 72), dtype) for _ in range(2))
    gates = rng.random((tokens, choices), F32)
    ids = rng.integers(EXPERTS, size=(tokens, choices), dtype=np.int32)
    return {"x": x, "gates": gates, **training.mlp_weights(rng, EXPERTS, 72, 40, dtype)}, dy, ids


def test_any_routing_without_a_recipe(backend, rng):
    """One program serves even routing, one busy expert, and ids that name no expert."""
    arrays, dy, ids = make_inputs(rng)
    run = backend.compile(layer_step(recipe=None), arrays, dy, ids)
    hostile = rng.choice(np.array([-(2**31), -1, 0, 4, EXPERTS, 2**31 - 1], np.int32), ids.shape)
    with backend.launching("product"):
        for routing in (ids, np.full_like(ids, 3), hostile, np.full_like(ids, -1)):
            expected = expected_layer(arrays, dy, routing)
            training.assert_step_within(run(arrays, dy, routing), expected, 1e-3)


def test_fp8(backend, rng):
    arrays, dy, ids = make_inputs(rng, BF16)
    actual = backend.run(layer_step(), arrays, dy, ids, launches=["sort", "hopper_fp8", "combine"])
    assert actual["y"].dtype == BF16
    training.assert_dtypes_follow(actual, arrays)
    training.assert_step_within(actual, expected_layer(arrays, dy, ids), 8e-2)
    expected = expected_layer(arrays, dy, ids, recipe="blockwise")
    assert_within(actual["y"], expected["y"], REQUANTIZED_BOUND)


def test_a_token_without_experts_reaches_nothing(backend, rng):
    arrays, dy, ids = make_inputs(rng)
    ids[7] = -1
    run = backend.compile(layer_step(), arrays, dy, ids)
    clean = run(arrays, dy, ids)
    arrays["x"][7] = arrays["gates"][7] = dy[7] = np.nan
    jax.tree.map(assert_equal, run(arrays, dy, ids), clean)
    assert_equal(clean["y"][7], 0)


@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_gates_of_zero_tiny_and_negative(platform, rng, recipe):
    """Each token is compared on its own, so that large gates cannot hide a tiny one."""
    arrays, dy, ids = make_inputs(rng, BF16, choices=1)
    arrays["gates"] *= rng.choice(np.array([0, 1e-20, -1e-9, -1, 1e4], F32), (TOKENS, 1))
    actual = platform.run(layer_step(recipe=recipe), arrays, dy, ids)
    expected, bound = expected_layer(arrays, dy, ids), 8e-2 if recipe else 1e-2
    training.assert_step_within(actual, expected, bound)
    for name in ("x", "y"):
        for token in range(TOKENS):
            assert_within(actual[name][token], expected[name][token], 2 * bound, name)
    closed = arrays["gates"] == 0
    assert_within(actual["gates"][closed], expected["gates"][closed], 2 * bound)


@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_a_row_beyond_float16_that_its_gate_brings_back(platform, recipe):
    x, ids, gates = np.ones((1, 128), F16), np.zeros((1, 1), np.int32), np.full((1, 1), 0.125, F16)
    w_in, w_out = np.ones((1, 128, 128), F16), np.full((1, 128, 128), 8, F16)
    y = platform.run(
        lambda *a: moe_layer(*a, activation="relu", recipe=recipe), x, ids, gates, w_in, w_out
    )
    assert y.dtype == F16
    assert_equal(y, 16384)


@pytest.mark.parametrize("leading", [(), (3, 2, 15)], ids=str)
def test_leading_dimensions(platform, rng, leading):
    arrays, dy, ids = make_inputs(rng, tokens=int(np.prod(leading)))
    expected = expected_layer(arrays, dy, ids)

    def shaped(array):
        return array.reshape(*leading, -1)

    arrays |= {name: shaped(arrays[name]) for name in ("x", "gates")}
    expected |= {name: shaped(expected[name]) for name in ("x", "gates", "y")}
    actual = platform.run(layer_step(recipe=None), arrays, shaped(dy), shaped(ids))
    training.assert_step_within(actual, expected, 1e-3)


def test_w_quantized_gives_the_same_result(platform, rng):
    arrays, _, ids = make_inputs(rng, BF16)

    def both(arrays, ids):
        prepared = tuple(quantize_weights(arrays[name]) for name in ("w_in", "w_out"))
        unread = arrays | {name: arrays[name] * 0 for name in ("w_in", "w_out")}
        return moe_layer(expert_ids=ids, **arrays), moe_layer(
            expert_ids=ids, w_quantized=prepared, **unread
        )

    assert_equal(*platform.run(both, arrays, ids))


def test_narrow_ids_and_many_experts(platform, rng):
    """255 is an expert here, and 256, which would mark an id as absent, does not fit the dtype."""
    weights = training.mlp_weights(rng, 256, 8, 8, bias=False)
    x, gates = inputs.normal(rng, (4, 8)), rng.random((4, 2), F32)
    ids = np.array([[255, 0], [1, 254], [255, 255], [128, 127]], np.uint8)
    actual = platform.run(lambda *a: moe_layer(*a, **weights, recipe=None), x, ids, gates)
    assert_within(actual, oracle.layer(x, ids, gates, **weights)[0], 1e-3)


@pytest.mark.parametrize(("tokens", "choices"), [(0, 2), (4, 0), (1, 1)])
@pytest.mark.cpu_every(2)
def test_dimensions_of_zero_and_one(platform, rng, tokens, choices):
    arrays, dy, ids = make_inputs(rng, tokens=tokens, choices=choices)
    actual = platform.run(layer_step(recipe=None), arrays, dy, ids)
    training.assert_step_within(actual, expected_layer(arrays, dy, ids), 1e-3)


def test_memory_does_not_grow_with_tokens_times_experts(platform):
    tokens, choices, experts, hidden = 16384, 2, 256, 64
    shapes = {
        "x": (tokens, hidden),
        "gates": (tokens, choices),
        "w_in": (experts, hidden, 2 * hidden),
        "w_out": (experts, hidden, hidden),
    }
    arrays = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
    ids = jax.ShapeDtypeStruct((tokens, choices), np.int32)
    needed = platform.temporary_bytes(layer_step(), arrays, arrays["x"], ids)
    assert needed < tokens * experts * hidden


def test_residuals_are_the_tokens_the_preactivation_and_fp8_weights():
    tokens, choices, experts, hidden, inner = 8192, 8, 128, 2048, 768
    shapes = (
        (tokens, hidden),
        (tokens, choices),
        (experts, hidden, 2 * inner),
        (experts, inner, hidden),
    )
    x, gates, *weights = (jax.ShapeDtypeStruct(shape, BF16) for shape in shapes)

    def residuals(ids, *arrays):
        return jax.tree.leaves(jax.vjp(lambda x, *rest: moe_layer(x, ids, *rest), *arrays)[1])

    saved = jax.eval_shape(residuals, gates.update(dtype=np.int32), x, gates, *weights)
    # By size, since the device decides which way round a weight is saved.
    large = [(leaf.size, leaf.dtype) for leaf in saved if leaf.size > tokens * choices]
    assert sorted(large) == [
        (tokens * hidden, BF16),
        (tokens * choices * 2 * inner, BF16),
        (experts * inner * hidden, oracle.E4M3),
        (experts * hidden * 2 * inner, oracle.E4M3),
    ]
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in saved if leaf.ndim < 3) < 226 << 20
