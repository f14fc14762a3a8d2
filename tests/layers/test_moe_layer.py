"""`moe_layer` on one device."""

import inputs
import jax
import numpy as np
import oracle
import pytest
import training
from checks import assert_equal, assert_within
from oracle import BF16, F32
from training import REQUANTIZED_BOUND, expected_from, with_gradients

from jax_sgmm import moe_layer, quantize_weights

TOKENS, EXPERTS, CHOICES = 90, 5, 3


def make_inputs(rng, dtype=F32, tokens=TOKENS, choices=CHOICES):
    x, dy = (inputs.normal(rng, (tokens, 72), dtype) for _ in range(2))
    gates = rng.random((tokens, choices), F32)
    ids = rng.integers(EXPERTS, size=(tokens, choices), dtype=np.int32)
    return {"x": x, "gates": gates, **training.mlp_weights(rng, EXPERTS, 72, 40, dtype)}, dy, ids


def layer_step(**options):
    return with_gradients(lambda ids, **arrays: moe_layer(expert_ids=ids, **arrays, **options))


def expected_layer(arrays, dy, ids, **options):
    return expected_from(oracle.layer(expert_ids=ids, **arrays, **options), dy)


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
    actual = backend.run(layer_step(), arrays, dy, ids, launches=["quantize", "hopper_fp8"])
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
