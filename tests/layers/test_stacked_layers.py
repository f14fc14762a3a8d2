"""Several layers of one shape, which share a cached trace but need different gradients."""

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import training
from checks import assert_within
from harness import to_host
from jax.sharding import PartitionSpec as P
from sharded import make_mesh, run_sharded

from jax_sgmm import grouped_dense, moe_layer, moe_mlp

SIZES = np.array([5, 3], np.int32)
IDS = np.repeat([0, 1], SIZES)[:, None]
LAYERS = {
    "moe_mlp": lambda x, w: moe_mlp(x, group_sizes=SIZES, recipe=None, **w),
    "moe_layer": lambda x, w: moe_layer(x, IDS, np.ones((8, 1), np.float32), recipe=None, **w),
}


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("wanted", [("first",), ("first", "second"), ("x", "second")])
@pytest.mark.parametrize("kind", [None, "auto", "explicit"])
def test_each_layer_gets_the_gradients_that_are_asked_of_it(cpu, rng, name, wanted, kind):
    first, second = (training.mlp_weights(rng, 2, 8, 8, bias=False) for _ in range(2))
    arrays = {"x": inputs.normal(rng, (8, 8)), "first": first, "second": second}

    def gradients(arrays):
        def loss(some):
            merged = arrays | some
            return LAYERS[name](LAYERS[name](merged["x"], merged["first"]), merged["second"]).sum()

        return jax.grad(loss)({key: arrays[key] for key in wanted})

    if kind is None:
        actual = cpu.run(gradients, arrays)
    else:
        actual = to_host(run_sharded(gradients, make_mesh(kind, e=2), (P("e"),), (arrays,))[0])
    spans = oracle.group_rows(SIZES, 8)
    middle, back_first = oracle.mlp(arrays["x"], spans=spans, **first)
    of_second = oracle.mlp(middle, spans=spans, **second)[1](np.ones((8, 8)))
    of_first = back_first(of_second["x"])
    expected = {"x": of_first["x"], "first": of_first, "second": of_second}
    for key in wanted:
        for part in ("w_in", "w_out") if key != "x" else ():
            assert_within(actual[key][part], expected[key][part], 1e-4, f"{key} {part}")
    if "x" in wanted:
        assert_within(actual["x"], expected["x"], 1e-4)


def test_a_backward_pass_outlives_another_gradient(platform):
    x, w = jnp.ones((8, 8)), jnp.ones((2, 8, 8))

    def loss(x, w):
        return grouped_dense(x, w, SIZES).sum()

    _, backward = jax.vjp(lambda x: loss(x, w), x)
    assert jax.grad(loss, 1)(x, w)[:, 0, 0].tolist() == SIZES.tolist()
    assert (backward(1.0)[0] == 8).all()
    assert (jax.grad(lambda x: 2 * loss(x, w))(x) == 16).all()
