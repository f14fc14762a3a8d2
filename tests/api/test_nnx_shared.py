"""The shared expert of `jax_sgmm.nnx.MoE`, and routing that is passed to the module."""

import dataclasses

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import assert_equal, assert_within
from launches import launches
from oracle import BF16, F32, F64
from routers import sigmoid, softmax

from jax_sgmm import interop, quantize
from jax_sgmm._src.backends.cuda import ffi

nnx = pytest.importorskip("flax.nnx")

from jax_sgmm.nnx import MoE  # noqa: E402

EXPERTS, HIDDEN = 3, 32


def draw(rng, count, width, form=None, halves=False):
    """`Experts`, and their values as the oracle takes them."""

    def weight(k, n):
        if form:
            return inputs.stored_weights(rng, count, k, n, form)
        return (inputs.normal(rng, (count, k, n), scale=k**-0.5),) * 2

    inner = [weight(HIDDEN, width) for _ in "gu"] if halves else [weight(HIDDEN, 2 * width)]
    (w_in, values), (w_out, down) = zip(*inner, strict=True), weight(width, HIDDEN)
    experts = interop.Experts(w_in if halves else w_in[0], w_out)
    return experts, {"w_in": np.concatenate(values, axis=-1), "w_out": down}


def call(platform, module, *args):
    graph, state = nnx.split(module)

    def layer(state, x, routing=None):
        return nnx.merge(graph, state)(x, routing=routing)

    with jax.default_matmul_precision("highest"):
        return platform.run(layer, state, *args)


def whole_result(x, ids, gates, routed, shared, shared_gate=1):
    of_shared, _ = oracle.mlp(x, spans=[slice(0, len(x))], **shared)
    return oracle.layer(x, ids, gates, **routed)[0] + shared_gate * of_shared


@pytest.mark.cpu_every(4)
@pytest.mark.parametrize(
    ("forms", "widths", "halves", "slices"),
    [
        ((None, None), (8, 24), (False, True), 3),
        ((None, None), (8, 16), (True, False), 2),
        ((None, None), (8, 12), (False, False), 0),
        (("blockwise",) * 2, (128, 256), (False, False), 2),
        (("blockwise",) * 2, (64, 64), (False, False), 1),
        (("blockwise",) * 2, (64, 128), (False, False), 0),  # a slice would cut a block
        (("rowwise",) * 2, (16, 32), (False, True), 2),
        (("mxfp4",) * 2, (32, 64), (True, True), 2),
        (("int4",) * 2, (32, 64), (False, True), 2),
        (("nvfp4",) * 2, (32, 64), (True, True), 2),
        (("tensorwise",) * 2, (16, 16), (False, True), 0),  # gate and up have different scales
        (("mxfp4", None), (32, 32), (False, False), 0),
    ],
)
def test_a_loaded_shared_expert(platform, rng, forms, widths, halves, slices):
    (experts, routed), (one, shared) = (
        draw(rng, *how) for how in zip((EXPERTS, 1), widths, forms, halves, strict=True)
    )
    router, x = inputs.normal(rng, (HIDDEN, EXPERTS), scale=0.2), inputs.normal(rng, (5, HIDDEN))
    module = MoE.from_experts(experts, EXPERTS, router=router, shared=one)
    assert (len(module.shared_slices), module.shared is None) == (slices, slices > 0)
    y, load = call(platform, module, x)
    gates = np.array([softmax(row) for row in x.astype(F64) @ router])
    ids = np.tile(np.arange(EXPERTS), (5, 1))
    assert_within(y, whole_result(x, ids, gates, routed, shared), 1e-3)
    assert_equal(load.counts, [5] * EXPERTS)


def test_only_the_same_function_is_joined(cpu, rng):
    def slices(width, routed_changes, shared_changes):
        experts = dataclasses.replace(draw(rng, EXPERTS, 8)[0], **routed_changes)
        shared = dataclasses.replace(draw(rng, 1, width)[0], **shared_changes)
        router = np.zeros((HIDDEN, EXPERTS), F32)
        return len(MoE.from_experts(experts, 1, router=router, shared=shared).shared_slices)

    function = {"activation": jax.nn.glu}
    biases = [{"b_out": np.ones((count, HIDDEN), F32)} for count in (EXPERTS, 1)]
    assert (slices(8, function, function), slices(16, function, function)) == (1, 0)
    assert (slices(8, *biases), slices(16, *biases), slices(8, {}, biases[1])) == (1, 0, 0)
    assert slices(8, {}, {"activation": "geglu"}) == slices(8, {}, {"recipe": "mxfp8"}) == 0
    assert slices(8, {"gates_on_input": True}, {}) == 0


@pytest.mark.parametrize("width", [16, 12])
def test_a_gated_shared_expert_under_a_given_routing(platform, rng, width):
    (experts, routed), (one, shared) = draw(rng, EXPERTS, 8), draw(rng, 1, width)
    module = MoE.from_experts(experts, 2, shared=one, shared_gate=True, rngs=nnx.Rngs(0))
    x, gates = inputs.normal(rng, (3, HIDDEN)), rng.random((3, 2), F32)
    # The ids from 3 on name no expert, though the shared expert's slices may lie there.
    ids = np.array([[2, 0], [3, 1], [4, -1]], np.int32)
    y, load = call(platform, module, x, (np.zeros((3, EXPERTS), F32), ids, gates))
    shared_gate = sigmoid(x.astype(F64) @ np.asarray(module.shared_gate[...]))
    assert_within(y, whole_result(x, ids, gates, routed, shared, shared_gate), 1e-3)
    assert_equal(load.counts, [1, 1, 1])


def test_a_replayed_routing_trains_as_the_original_does(cpu, rng):
    options = {"shared_width": 4, "shared_gate": True, "groups": 2, "top_groups": 1}
    graph, shapes = nnx.split(
        nnx.eval_shape(
            lambda: MoE(8, 4, 4, 2, recipe=None, group_best=1, rngs=nnx.Rngs(0), **options)
        )
    )
    state = jax.tree.map(
        lambda leaf: jnp.asarray(inputs.normal(rng, leaf.shape, scale=0.3)), shapes
    )
    module, x = nnx.merge(graph, state), inputs.normal(rng, (6, 8))

    def loss(state, replays):
        module, routing = nnx.merge(graph, state), None
        if replays:
            routing = module.route(x, expert_ids=module.route(x).expert_ids)
        y, load = module(x, routing=routing)
        return (y**2).sum() + load.balance_loss

    plain, replayed = cpu.run(lambda s: [jax.grad(loss)(s, flag) for flag in (False, True)], state)
    jax.tree.map(lambda a, b: assert_within(a, b, 1e-5), replayed, plain)
    assert all(leaf.any() for leaf in jax.tree.leaves(plain)) and "shared_gate" in plain
    logits, ids, _ = cpu.run(lambda x: module.route(x, mask=np.arange(6) < 4), x)
    assert_within(logits, x.astype(F64) @ np.asarray(module.router[...]), 1e-5)
    assert_equal(ids[:4, 0], logits[:4].argmax(axis=1))
    assert_equal(ids[4:], -1)


@pytest.mark.skipif(ffi.kernels is None, reason="needs the CUDA extension")
def test_a_shared_expert_adds_no_kernel_to_a_decode_step():
    def experts(count, width):
        shapes = (count, 256, 2 * width), (count, width, 256)
        weights = (quantize(jnp.ones(shape, BF16), axis=-2) for shape in shapes)
        return interop.Experts(*weights, recipe="blockwise")

    def kernels(shared_width):
        def build():
            shared = experts(1, shared_width) if shared_width else None
            return MoE.from_experts(experts(8, 128), 2, router=jnp.ones((256, 8)), shared=shared)

        graph, state = nnx.split(nnx.eval_shape(build))
        return launches(90, lambda s, x: nnx.merge(graph, s)(x)[0], state, np.ones((1, 256), BF16))

    assert kernels(256) == kernels(0) != kernels(160)


def test_bad_arguments(cpu, rng):
    experts, one = draw(rng, EXPERTS, 8)[0], draw(rng, 1, 8)[0]
    router, x = np.zeros((HIDDEN, EXPERTS), F32), np.zeros((2, HIDDEN), F32)
    for options, words in [
        ({"shared": experts}, r"shared.w_out must have shape \(1,"),
        ({"shared": (one.w_in, one.w_out)}, "shared must be an interop.Experts"),
        ({"shared": one, "shared_width": 8, "rngs": nnx.Rngs(0)}, "one is loaded"),
        ({"shared": one, "shared_gate": True}, "shared_gate.*rngs="),
        ({"shared_gate": True, "rngs": nnx.Rngs(0)}, "no shared expert"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            MoE.from_experts(experts, 2, router=router, **options)
    module = MoE.from_experts(experts, 2, router=router)
    with pytest.raises(TypeError, match="routing must be"):
        module(x, routing=([[0, 1]] * 2, [[0.5, 0.5]] * 2))
    with pytest.raises(ValueError, match=r"routing.logits must have shape \(2, 3\)"):
        module(x, routing=([[0.0] * 3], [[0, 1]], [[0.5, 0.5]]))
