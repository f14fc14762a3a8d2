"""`vmap` over members that share their weights, and its gradient."""

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import training
from checks import assert_within
from oracle import BF16, F32, F64

from jax_sgmm import grouped_dense, moe_layer, moe_mlp, ragged_dot
from jax_sgmm._src.backends import cuda

EXPERTS = 3


def ids_for(sizes, rows):
    """Two choices a token, some of which name no expert."""
    return (jnp.arange(2 * rows).reshape(rows, 2) + sizes[0]) % (len(sizes) + 1)


LAYERS = {
    "ragged_dot": lambda x, w, sizes, **o: ragged_dot(x, w["w_in"], sizes, **o),
    "grouped_dense": lambda x, w, sizes, **o: grouped_dense(
        x, w["w_in"], sizes, bias=w["b_in"], activation="swiglu", **o
    ),
    "moe_mlp": lambda x, w, sizes, **o: moe_mlp(x, group_sizes=sizes, **w, **o),
    "moe_layer": lambda x, w, sizes, **o: moe_layer(x, ids_for(sizes, len(x)), x[:, :2], **w, **o),
}


def loss_of(name, recipe):
    return lambda x, w, sizes: LAYERS[name](x, w, sizes, recipe=recipe).astype(F32).sum()


def batch_loss(loss):
    return lambda x, w, sizes: jax.vmap(loss, (0, None, 0))(x, w, sizes).sum()


@pytest.mark.parametrize("recipe", ["blockwise", "tensorwise", None])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.cpu_every(5)
def test_the_gradient_is_the_sum_over_members(backend, rng, name, recipe):
    """The members differ so much in size that a shared scale would flush the small one's `dx`."""
    x = inputs.normal(rng, (3, 150, 128)) * np.array([1, 2**-24, 3], F32)[:, None, None]
    weights = training.mlp_weights(rng, EXPERTS, 128, 128, BF16)
    weights["b_in"] *= 0
    sizes = np.array([[40, 0, 0], [0, 140, 3], [1, 0, 149]], np.int32)
    gradient = jax.grad(loss_of(name, recipe), (0, 1))

    def three_ways(x, w, sizes):
        alone = jax.lax.map(lambda pair: gradient(pair[0], w, pair[1]), (x, sizes))
        summed = jax.grad(batch_loss(loss_of(name, recipe)), (0, 1))(x, w, sizes)
        return alone, jax.vmap(gradient, (0, None, 0))(x, w, sizes), summed

    (dx, dw), each, summed = backend.run(three_ways, x.astype(BF16), weights, sizes)
    bound = training.REQUANTIZED_BOUND if recipe else 1e-2
    for member in range(len(x)):
        for actual in (each[0], summed[0]):
            assert_within(actual[member], dx[member].astype(F64), bound, "x")
    # One scale for all members rounds wgrad's operands otherwise than each member's own does.
    of_sum = 8e-2 if recipe == "tensorwise" else bound
    for key in dw:
        assert_within(each[1][key], dw[key].astype(F64), bound, key)
        for expert, members in enumerate(dw[key].astype(F64).swapaxes(0, 1)):
            # Each member was rounded, and that error does not shrink when they cancel.
            error = np.linalg.norm(summed[1][key][expert].astype(F64) - members.sum(axis=0))
            assert error <= of_sum * np.linalg.norm(members), key


def test_a_batch_of_batches(platform, rng):
    x, dy = (inputs.normal(rng, (2, 3, 20, 16)) for _ in range(2))
    weights, sizes = training.mlp_weights(rng, EXPERTS, 16, 8), np.array([7, 0, 11], np.int32)

    def layer(x, **weights):
        return jax.vmap(jax.vmap(lambda x: moe_mlp(x, group_sizes=sizes, recipe=None, **weights)))(
            x
        )

    actual = platform.run(training.with_gradients(layer), {"x": x, **weights}, dy)
    spans = oracle.group_rows(sizes, 20)
    members = [
        training.expected_from(oracle.mlp(x[index], spans=spans, **weights), dy[index])
        for index in np.ndindex(2, 3)
    ]
    expected = {name: np.stack([member[name] for member in members]) for name in actual}
    expected = {
        name: value.sum(axis=0) if name in weights else value.reshape(x.shape)
        for name, value in expected.items()
    }
    training.assert_step_within(actual, expected, 1e-3)


@pytest.mark.parametrize("recipe", ["blockwise", None])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.cpu_every(2)
def test_a_batch_takes_the_memory_of_its_tokens(platform, name, recipe):
    if platform.on_gpu and not recipe and cuda.capability_of(platform.device) != cuda.HOPPER:
        pytest.skip("only Hopper's 16-bit wgrad gathers its rows")
    members, rows, experts, hidden, width = 40, 128, 64, 2048, 768
    shapes = {
        "w_in": (experts, hidden, 2 * width),
        "w_out": (experts, width, hidden),
        "b_in": (experts, 2 * width),
    }
    weights = {key: jax.ShapeDtypeStruct(shape, BF16) for key, shape in shapes.items()}

    def memory(loss, *leading):
        x = jax.ShapeDtypeStruct((*leading, hidden), BF16)
        sizes = jax.ShapeDtypeStruct((*leading[:-1], experts), np.int32)
        step = jax.grad(loss, (0, 1))
        return platform.temporary_bytes(step, x, weights, sizes)

    loss = loss_of(name, recipe)
    routes = 8 * members * rows  # `ragged_dot` alone may have no other temporary
    assert memory(batch_loss(loss), members, rows) < 1.5 * memory(loss, members * rows) + routes


@pytest.mark.parametrize("name", LAYERS)
def test_a_batch_may_be_symbolic(cpu, rng, name):
    x, weights = inputs.normal(rng, (2, 6, 8)), training.mlp_weights(rng, EXPERTS, 8, 4)
    sizes = np.array([[2, 0, 3], [1, 4, 1]], np.int32)
    gradient = jax.jit(jax.grad(batch_loss(loss_of(name, None)), 1))
    types = jax.export.symbolic_args_specs((x, weights, sizes), ("b, ...", None, "b, ..."))
    actual = jax.export.export(gradient, platforms=["cpu"])(*types).call(x, weights, sizes)
    assert_within(
        np.asarray(actual["w_in"]), np.asarray(gradient(x, weights, sizes)["w_in"], F64), 1e-5
    )


def test_a_hessian_vector_product_through_a_batch(platform, rng):
    x, w, direction = (inputs.normal(rng, s) for s in [(2, 6, 8), (2, 8, 4), (2, 8, 4)])

    def loss(w):
        return (jax.vmap(lambda x: grouped_dense(x, w, [2, 4], recipe=None))(x) ** 2).sum() / 2

    actual = platform.run(lambda w, v: jax.jvp(jax.grad(loss), (w,), (v,))[1], w, direction)
    rows = [part.reshape(-1, 8).astype(F64) for part in np.split(x, [2], axis=1)]
    assert_within(actual, np.stack([part.T @ part for part in rows]) @ direction, 1e-3)
