"""`jax_sgmm.nnx.MoE`."""

import doctest
import inspect

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import assert_equal, assert_within
from harness import to_host
from jax.sharding import PartitionSpec as P
from oracle import BF16, F32, F64
from programs import run_python
from routers import MODELS, reference_balance
from sharded import assert_trees_close, make_mesh, run_sharded

from jax_sgmm import ClampedSwiGLU, Parallel, interop

nnx = pytest.importorskip("flax.nnx")

from jax_sgmm.nnx import MoE  # noqa: E402


def test_importing_the_library_does_not_import_flax():
    run_python("-c", "import sys, jax_sgmm; assert 'flax' not in sys.modules", JAX_PLATFORMS="cpu")


def test_the_example_runs(platform):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(MoE), {}, "MoE", None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def weights_of(stack):
    arrays = to_host(stack.arrays())
    return arrays | {name: np.concatenate(arrays[name], axis=-1) for name in ("w_in", "b_in")}


def test_a_deepseek_layer(platform, rng):
    options, reference = MODELS["DeepSeek-V3"]
    extras = dict.fromkeys(["use_bias", "router_bias", "score_bias"], True)
    module = MoE(24, 16, 16, 4, recipe=None, shared_width=8, rngs=nnx.Rngs(0), **options, **extras)
    graph, state = nnx.split(module)
    state = jax.tree.map(lambda leaf: inputs.normal(rng, leaf.shape, scale=0.3), state)
    nnx.update(module, state)
    x = inputs.normal(rng, (30, 24))
    with jax.default_matmul_precision("highest"):
        y, load = platform.run(lambda state, x: nnx.merge(graph, state)(x), state, x)
    logits = x.astype(F64) @ np.asarray(module.router[...]) + np.asarray(module.router_bias[...])
    chosen = [reference(row, np.asarray(module.score_bias[...]), 4) for row in logits]
    ids, gates = np.array([list(c) for c in chosen]), np.array([list(c.values()) for c in chosen])
    routed, _ = oracle.layer(x, ids, gates, **weights_of(module.experts))
    shared, _ = oracle.mlp(x, spans=[slice(0, 30)], **weights_of(module.shared))
    assert_within(y, routed + shared, 1e-3)
    assert_equal(load.counts, np.bincount(ids.ravel(), minlength=16))
    assert load.balance_loss == pytest.approx(reference_balance(logits, ids, "sigmoid"), 1e-4)
    assert "score_bias" not in nnx.state(module, nnx.Param)


def loss(module, x, prepared=False):
    y, load = module(x, w_quantized=module.quantize_weights() if prepared else None)
    return (y.astype(F32) ** 2).sum() + load.balance_loss


def with_rounded_experts(state):
    experts = jax.tree.map(lambda leaf: np.asarray(leaf).astype(BF16), state["experts"])
    return nnx.merge_state(state, nnx.State({"experts": experts}))


def test_weights_quantized_once_give_the_same_gradients(platform, rng):
    module, x = MoE(32, 32, 4, 2, dtype=BF16, rngs=nnx.Rngs(0)), inputs.normal(rng, (2, 9, 32))
    graph, state = nnx.split(module)

    def both(state, x):
        return [nnx.grad(loss)(nnx.merge(graph, state), x, once) for once in (True, False)]

    once, each = platform.run(both, state, x)
    jax.tree.map(assert_equal, with_rounded_experts(once), with_rounded_experts(each))
    assert all(leaf.dtype == F32 and leaf.any() for leaf in jax.tree.leaves(once))


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize("recipe", ["blockwise", "rowwise", "mxfp8", None, "tensorwise", "nvfp4"])
def test_a_dtype_of_bfloat16_gives_the_bits_of_rounded_weights(platform, rng, recipe):
    """Only the weights' gradients differ: they are not rounded on their way to float32."""
    module = MoE(128, 128, 2, 2, recipe=recipe, dtype=BF16, rngs=nnx.Rngs(0))
    (graph, state), x = nnx.split(module), inputs.normal(rng, (70, 128), BF16)

    def step(state, x):
        y, backward = jax.vjp(lambda state, x: nnx.merge(graph, state)(x)[0], state, x)
        return y, *backward(y)

    def both(wide, narrow, x):
        return step(wide, x), step(narrow, x)

    (y, dstate, dx), expected = platform.run(both, state, with_rounded_experts(state), x)
    jax.tree.map(assert_equal, (y, with_rounded_experts(dstate), dx), expected)
    for gradient in jax.tree.leaves(dstate["experts"]):
        assert gradient.dtype == F32 and (gradient != gradient.astype(BF16)).any()


def test_loaded_quantized_experts_are_no_parameters(platform, rng):
    w_in, w_out = (inputs.stored_weights(rng, 4, 32, n, "mxfp4")[0] for n in (64, 32))
    experts = interop.Experts(w_in, w_out, activation=ClampedSwiGLU())
    router, x = inputs.normal(rng, (32, 4)), inputs.normal(rng, (5, 32), BF16)
    module = MoE.from_experts(experts, 4, router=router)
    assert list(nnx.jit(nnx.grad(loss))(module, x)) == ["router"]
    assert module.quantize_weights() == [None, None]
    gates = jax.nn.softmax(x.astype(F32) @ router)
    expected = np.asarray(experts(x, np.tile(np.arange(4), (5, 1)), gates), F64)
    assert_within(np.asarray(module(x)[0]), expected, 1e-2)


@pytest.mark.parametrize(
    ("activation", "gated"), [("gelu", False), (jnp.tanh, False), (jax.nn.glu, True)]
)
def test_the_weights_suit_the_activation(cpu, activation, gated):
    module = nnx.eval_shape(lambda: MoE(8, 4, 2, 1, activation=activation, rngs=nnx.Rngs(0)))
    assert len(jax.tree.leaves(nnx.state(module.experts))) == 2 + gated


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_parallel_places_the_parameters(cpu, rng, kind):
    def build(parallel):
        return MoE(16, 8, 4, 2, recipe=None, shared_width=8, parallel=parallel, rngs=nnx.Rngs(0))

    x, step = inputs.normal(rng, (8, 3, 16)), nnx.jit(nnx.grad(loss))
    expected = step(build(None), x)
    with jax.set_mesh(make_mesh(kind, a=2, b=2, c=2)):
        module = build(Parallel(tokens=("a", "b"), experts="b", width="c", fsdp="a"))
        assert module.experts.w_out[...].sharding.spec == P("b", "c", "a")
        assert_trees_close(step(module, jax.device_put(x, P(("a", "b")))), expected)


@pytest.mark.parametrize("split", ["experts", "fsdp"])
def test_float32_parameters_are_rounded_on_a_mesh_too(cpu, rng, split):
    """Unrounded weights would give a result about 4% away."""

    def build(parallel):
        return MoE(256, 16, 2, 2, dtype=BF16, parallel=parallel, rngs=nnx.Rngs(0))

    x, forward = inputs.normal(rng, (8, 256), BF16), nnx.jit(lambda module, x: module(x)[0])
    expected = forward(build(None), x)
    with jax.set_mesh(make_mesh("explicit", a=2)):
        module = build(Parallel(tokens="a", **{split: "a"}))
        assert_trees_close(forward(module, jax.device_put(x, P("a"))), expected, 6e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"k": 9}, "k must be"),
        ({"parallel": Parallel(experts="a")}, "set_mesh"),
        ({"parallel": Parallel(width="b", mesh=make_mesh("auto", a=2))}, "width.*has only"),
        ({"parallel": Parallel(experts="a", mesh=make_mesh("auto", a=8))}, "do not divide 4"),
    ],
)
def test_bad_options_are_refused_at_once(cpu, options, words):
    with pytest.raises(ValueError, match=words):
        nnx.eval_shape(lambda: MoE(8, 8, 4, **({"k": 2} | options), rngs=nnx.Rngs(0)))


def test_the_router_of_one_choice_learns_from_the_result(cpu, rng):
    def result(router):
        return MoE.from_experts(experts, 1, router=router)(x)[0].sum()

    (experts, router), x = plain_experts(rng), inputs.normal(rng, (5, 8))
    assert cpu.run(jax.grad(result), router).all()


@pytest.mark.parametrize("options", [{}, {"kernel_init": nnx.initializers.lecun_normal()}])
def test_the_fan_in_is_that_of_one_expert(cpu, options):
    arrays = cpu.run(lambda: MoE(64, 32, 16, 2, rngs=nnx.Rngs(0), **options).experts.arrays())
    (gate, up), down = arrays["w_in"], arrays["w_out"]
    assert [gate.std(), up.std(), down.std()] == pytest.approx([1 / 8, 1 / 8, 32**-0.5], 0.02)
    assert len({matrix.tobytes() for matrix in (*gate, *up)}) == 32


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_each_device_draws_its_own_experts(cpu, kind):
    def build():
        return nnx.state(MoE(64, 64, 512, 2, parallel=Parallel(experts="e"), rngs=nnx.Rngs(0)))

    with jax.set_mesh(make_mesh(kind, e=8)):
        scratch = cpu.temporary_bytes(build)
    one_devices_share = 3 * 512 * 64 * 64 * 4 // 8
    assert scratch < one_devices_share


def plain_experts(rng, **biases):
    w_in, w_out = inputs.normal(rng, (4, 8, 12), BF16), inputs.normal(rng, (4, 6, 8), BF16)
    return interop.Experts(w_in, w_out, **biases), inputs.normal(rng, (8, 4), BF16)


@pytest.mark.parametrize(("options", "dtype"), [({}, BF16), ({"param_dtype": F32}, F32)])
def test_loaded_arrays_are_cast_to_a_given_param_dtype(cpu, rng, options, dtype):
    experts, router = plain_experts(rng, b_out=np.ones((4, 8), BF16))
    module = MoE.from_experts(experts, 2, router=router, **options)
    assert [leaf.dtype for leaf in jax.tree.leaves(nnx.state(module, nnx.Param))] == [dtype] * 4
    assert_equal(module.experts.w_in[...], experts.w_in)


def test_the_options_add_to_loaded_experts(cpu, rng):
    experts, router = plain_experts(rng, b_out=np.ones((4, 8), BF16))
    options = {"shared_width": 2, "kernel_init": nnx.initializers.ones, "rngs": nnx.Rngs(0)}
    module = MoE.from_experts(experts, 2, router=router, use_bias=True, dtype=F32, **options)
    arrays = module.experts.arrays()
    assert {array.dtype for array in arrays.values()} == {F32}
    assert arrays["b_in"].shape == (4, 12) and not arrays["b_in"].any()
    assert_equal(arrays["b_out"], 1)
    assert_equal(module.shared.w_out[...], np.ones((1, 2, 8)))
    assert_equal(module.router[...], router)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shared_width": 8}, "shared_width.*rngs="),
        ({"router": None}, "router=, or rngs="),
        ({"kernel_init": nnx.initializers.ones}, "kernel_init has nothing to draw"),
        ({"use_bias": False}, "the experts have biases"),
        ({"router_bias": np.ones(4)}, "router_bias must be True or False"),
        ({"param_dtype": np.int8}, "param_dtype must be"),
    ],
)
def test_from_experts_refuses_an_option_that_cannot_take_effect(cpu, rng, options, words):
    experts, router = plain_experts(rng, b_out=np.ones((4, 8), BF16))
    with pytest.raises((TypeError, ValueError), match=words):
        MoE.from_experts(experts, 2, **({"router": router} | options))


@pytest.mark.parametrize(("kind", "recipe"), [("explicit", "nvfp4"), ("auto", "mxfp4")])
def test_parallel_splits_quantized_experts(cpu, rng, kind, recipe):
    (gate, gates), (down, downs) = (
        inputs.stored_weights(rng, 4, k, n, recipe) for k, n in ((32, 64), (64, 32))
    )
    experts, x = interop.Experts((gate, gate), down), inputs.normal(rng, (6, 32))
    mesh, parallel = make_mesh(kind, e=2, t=2, f=2), Parallel(experts="e", width="t", fsdp="f")

    def build():
        return MoE.from_experts(experts, 4, router=np.zeros((32, 4), F32), parallel=parallel)

    with jax.set_mesh(mesh):
        module = build()
        stored = module.experts.w_out.get_value()
        assert stored.data.sharding.spec == stored.scale.sharding.spec == P("e", "f", "t")
        graph, state = nnx.split(module)
        specs = nnx.get_partition_spec(nnx.state(nnx.eval_shape(build)))
        assert specs.experts.w_out.get_value()[0] == "e"
        y, _ = run_sharded(
            lambda state, x: nnx.merge(graph, state)(x)[0], mesh, (specs, P()), (state, x)
        )
    ids, quarters = np.tile(np.arange(4), (6, 1)), np.full((6, 4), 0.25)
    expected, _ = oracle.layer(x, ids, quarters, np.concatenate([gates, gates], axis=-1), downs)
    assert_within(np.asarray(y), expected, 1e-3)
