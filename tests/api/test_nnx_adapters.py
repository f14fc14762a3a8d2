"""`MoE.add_adapters` and `MoE.to_experts`."""

import dataclasses

import inputs
import jax
import numpy as np
import oracle
import pytest
from checks import assert_equal, assert_within
from jax.sharding import PartitionSpec as P
from oracle import BF16, F32
from sharded import make_mesh

from jax_sgmm import LoRA, Parallel, interop

nnx = pytest.importorskip("flax.nnx")

from jax_sgmm.nnx import MoE  # noqa: E402

EXPERTS, HIDDEN, WIDTH, RANK = 4, 32, 32, 3


def frozen(rng, count):
    """MXFP4 `Experts`, and their values."""
    (w_in, inner), (w_out, down) = (
        inputs.stored_weights(rng, count, k, n, "mxfp4")
        for k, n in ((HIDDEN, 2 * WIDTH), (WIDTH, HIDDEN))
    )
    return interop.Experts(w_in, w_out), [inner, down]


def test_adapters_train_the_routed_experts_alone(platform, rng):
    (routed, values), (shared, shared_values) = frozen(rng, EXPERTS), frozen(rng, 1)
    moe = MoE.from_experts(routed, EXPERTS, router=np.zeros((HIDDEN, EXPERTS), F32), shared=shared)
    moe.add_adapters(RANK, alpha=2 * RANK, rngs=nnx.Rngs(0))
    assert moe.shared_slices == range(EXPERTS, EXPERTS + 1)
    adapters = [moe.experts.adapters[name] for name in ("w_in", "w_out")]
    for index, adapter in enumerate(adapters):
        a, b = np.asarray(adapter.a[...]), np.asarray(adapter.b[...])
        assert not b.any() and 0.9 < np.abs(a).max() * a.shape[1] ** 0.5 <= 1
        adapter.b[...] = b = inputs.normal(rng, b.shape, scale=values[index].std())
        values[index] = values[index] + 2 * a @ b
    graph, trained, rest = nnx.split(moe, nnx.LoRAParam, ...)
    assert len(jax.tree.leaves(trained)) == 4
    x, dy = inputs.normal(rng, (5, HIDDEN)), inputs.normal(rng, (5, HIDDEN))

    def step(trained, rest):
        y, backward = jax.vjp(lambda trained: nnx.merge(graph, trained, rest)(x)[0], trained)
        return y, backward(dy)[0].experts.adapters["w_out"].b[...]

    with jax.default_matmul_precision("highest"):
        y, db = platform.run(step, trained, rest)
    ids, gates = np.tile(np.arange(EXPERTS), (5, 1)), np.full((5, EXPERTS), 1 / EXPERTS)
    expected, backward = oracle.layer(x, ids, gates, *values)
    assert_within(y, expected + oracle.mlp(x, *shared_values, [slice(0, 5)])[0], 1e-3)
    assert_within(db, 2 * a.mT @ backward(dy)["w_out"], 1e-3)

    experts = moe.to_experts()
    assert experts.count == EXPERTS
    assert_equal(experts.w_in.base.data, routed.w_in.data)
    assert_equal(experts.w_out.b, 2 * b)


def test_loaded_adapters_become_parameters(cpu, rng):
    (routed, _), (shared, _) = frozen(rng, EXPERTS), frozen(rng, 1)
    a, b = inputs.normal(rng, (EXPERTS, WIDTH, RANK)), inputs.normal(rng, (EXPERTS, RANK, HIDDEN))
    routed = dataclasses.replace(routed, w_out=LoRA(routed.w_out, a, b))
    moe = MoE.from_experts(routed, 2, shared=shared, rngs=nnx.Rngs(0))
    assert moe.shared is None and len(jax.tree.leaves(nnx.state(moe, nnx.LoRAParam))) == 2
    jax.tree.map(assert_equal, moe.to_experts(), routed)
    with pytest.raises(ValueError, match="have adapters already"):
        moe.add_adapters(RANK, rngs=nnx.Rngs(0))


def test_to_experts_keeps_the_stored_dtype(cpu):
    moe = MoE(8, 8, 2, 1, use_bias=True, dtype=BF16, rngs=nnx.Rngs(0))
    assert [leaf.dtype for leaf in jax.tree.leaves(moe.to_experts())] == [F32] * 6


def test_parallel_splits_the_factors_as_their_weights(cpu):
    parallel = Parallel(experts="e", width="t", fsdp="f")
    with jax.set_mesh(make_mesh("explicit", e=2, t=2, f=2)):
        moe = MoE(HIDDEN, WIDTH, EXPERTS, 2, parallel=parallel, rngs=nnx.Rngs(0))
        moe.add_adapters(RANK, rngs=nnx.Rngs(1))
        experts = moe.to_experts()
    up, down = experts.w_in[1], experts.w_out
    assert (up.a.sharding.spec, up.b.sharding.spec) == (P("e", "f", None), P("e", None, "t"))
    assert (down.a.sharding.spec, down.b.sharding.spec) == (P("e", "t", None), P("e", None, "f"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": 0}, ValueError, "rank must be a positive"),
        ({"rank": 1.5}, TypeError, "rank must be a Python or NumPy integer"),
        ({"rank": True}, TypeError, "rank must be a Python or NumPy integer"),
        ({"alpha": 0}, ValueError, "alpha must be a positive"),
        ({"alpha": "8"}, ValueError, "alpha must be a positive"),
    ],
)
def test_bad_options_are_named(cpu, options, error, message):
    moe = nnx.eval_shape(lambda: MoE(8, 8, 2, 1, rngs=nnx.Rngs(0)))
    with pytest.raises(error, match=message):
        moe.add_adapters(**({"rank": 2} | options), rngs=nnx.Rngs(0))
