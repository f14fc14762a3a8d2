"""A function as a layer's `activation`."""

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import training
from checks import assert_within
from inputs import device_sizes
from jax.sharding import PartitionSpec as P
from oracle import BF16, F32
from sharded import make_mesh
from training import expected_layer, join_halves, layer_step, split_halves, with_gradients

from jax_sgmm import grouped_dense, moe_layer, moe_mlp

SIZES = device_sizes(9, 0, 14)
SPANS = oracle.group_rows(SIZES, 30)


def swiglu(rows):
    gate, up = jnp.split(rows.astype(F32), 2, axis=1)
    return jax.nn.silu(gate) * up


def normalized(scale, rows):
    """Neither this nor its derivative is finite at a row of zeros."""
    return scale * rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("recipe", "dtype", "bound"), [(None, F32, 1e-3), ("blockwise", BF16, 8e-2)]
)
@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.cpu_every(3)
def test_it_equals_the_named_activation(backend, rng, recipe, dtype, bound, halves):
    arrays, dy, ids = training.layer_inputs(rng, 70, 2, 3, 72, 40, dtype)
    step = layer_step(recipe=recipe, activation=swiglu)
    actual = backend.run(step, split_halves(arrays) if halves else arrays, dy, ids)
    training.assert_step_within(join_halves(actual), expected_layer(arrays, dy, ids), bound)


@pytest.mark.parametrize("routed", [False, True])
def test_an_array_that_it_closes_over_gets_no_gradient_from_dead_rows(platform, rng, routed):
    x, dy = (inputs.poisoned(inputs.normal(rng, (30, 16)), SPANS) for _ in range(2))
    weights = training.mlp_weights(rng, 3, 16, 8, gated=False, bias=False)
    ids = np.repeat([0, 1, 2, -1], [*SIZES, 7])[:, None]

    def layer(x, scale):
        options = {"activation": lambda rows: normalized(scale, rows), "recipe": None, **weights}
        if routed:
            return moe_layer(x, ids, np.ones((30, 1), F32), **options)
        return moe_mlp(x, group_sizes=SIZES, **options)

    actual = platform.run(with_gradients(layer), {"x": x, "scale": np.full(8, 2, F32)}, dy)
    hidden = oracle.dense(x, weights["w_in"], SPANS)[0]
    hidden[:23] /= np.linalg.norm(hidden[:23], axis=1, keepdims=True)
    y, backward = oracle.dense(2 * hidden, weights["w_out"], SPANS)
    assert_within(actual["y"], y, 1e-3)
    assert_within(actual["scale"], (backward(dy)["x"] * hidden).sum(axis=0), 1e-3)
    assert np.isfinite(actual["x"]).all() and not actual["x"][23:].any()


def test_dead_rows_of_a_dense_layer_stay_zero(platform, rng):
    x, w = inputs.normal(rng, (30, 16)), inputs.normal(rng, (3, 16, 8))
    actual = platform.run(
        lambda *a: grouped_dense(*a, activation=jnp.cos, recipe=None), x, w, SIZES
    )
    expected = np.cos(oracle.dense(x, w, SPANS)[0]) * inputs.live_rows(SPANS, 30)[:, None]
    assert_within(actual, expected, 1e-3)


def test_each_call_sees_what_the_function_closes_over_now(cpu):
    x, w, factor = np.ones((2, 4), F32), np.ones((1, 4, 4), F32), [1.0]

    def scaled(rows):
        return rows * factor[0]

    for factor[0] in (1.0, 3.0):
        y = moe_layer(x, [[0], [0]], x[:, :1], w, w, activation=scaled, recipe=None)
        assert (np.asarray(y) == 16 * factor[0]).all()


def test_with_experts_on_several_devices(cpu, rng):
    arrays, dy, ids = training.layer_inputs(rng, 24, 2, 4, 16, 8)

    def layer(ids, **arrays):
        def shard(ids, arrays):
            return moe_layer(
                expert_ids=ids, **arrays, activation=swiglu, recipe=None, axis_name="e"
            )

        return jax.shard_map(shard, mesh=make_mesh("auto", e=2), in_specs=P("e"), out_specs=P("e"))(
            ids, arrays
        )

    actual = jax.device_get(jax.jit(with_gradients(layer))(arrays, dy, ids))
    training.assert_step_within(actual, expected_layer(arrays, dy, ids), 1e-3)


@pytest.mark.parametrize(
    "function", [jnp.sum, jnp.transpose, jnp.signbit, lambda rows: (rows, rows)]
)
def test_a_function_that_gives_no_rows_is_refused(function):
    with pytest.raises(ValueError, match="activation must map rows"):
        grouped_dense(np.ones((3, 4), F32), np.ones((1, 4, 8), F32), [3], activation=function)
