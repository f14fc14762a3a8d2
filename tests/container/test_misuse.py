"""A `Quantized` that is trained or cast with the rest of a pytree is refused."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_within
from inputs import integers, stored, stored_weights
from oracle import BF16, E2M1, E4M3, F32

import jax_sgmm as sgmm
from jax_sgmm import interop

pytestmark = pytest.mark.usefixtures("cpu")

SIZES = [3, 5]
X = np.ones((8, 32), F32)
REFUSAL = "optimizer's parameters"


def product(x, w):
    return sgmm.grouped_dense(x, w, SIZES, recipe=None).sum()


def frozen_loss(params):
    return product(params["x"], jax.lax.stop_gradient(params["w"]))


@pytest.mark.parametrize("recipe", ["mxfp4", "mxfp8", "nvfp4", "blockwise", "tensorwise"])
@pytest.mark.parametrize(
    "gradient",
    [
        jax.grad(frozen_loss),
        jax.jit(jax.value_and_grad(frozen_loss)),
        jax.grad(jax.jit(frozen_loss)),
        jax.grad(jax.checkpoint(frozen_loss)),
        jax.grad(lambda params: params["x"].sum()),
        lambda params: jax.vjp(frozen_loss, params),
    ],
    ids=["eager", "in jit", "of jit", "of checkpoint", "unused", "vjp"],
)
def test_frozen_weights_among_the_parameters_get_no_gradient(rng, recipe, gradient):
    with pytest.raises(TypeError, match=REFUSAL):
        gradient({"x": X, "w": stored_weights(rng, 2, 32, 8, recipe)[0]})


def test_nor_do_they_inside_experts_or_with_integer_data():
    weight = sgmm.Quantized(np.ones((2, 32, 32), jnp.int4), np.ones((2, 32, 1)), block=(1, 32)).mT
    with pytest.raises(TypeError, match=REFUSAL):
        jax.grad(lambda experts: 0.0, allow_int=True)(interop.Experts(weight, weight))


def test_nor_do_they_in_a_flax_parameter(rng):
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Dict(x=nnx.Param(X), w=nnx.Param(stored_weights(rng, 2, 32, 8, "mxfp4")[0]))
    with pytest.raises(TypeError, match=REFUSAL):
        nnx.grad(lambda model: frozen_loss({k: v.get_value() for k, v in model.items()}))(model)


@pytest.mark.parametrize("recipe", ["mxfp4", "mxfp8", "blockwise"])
@pytest.mark.parametrize("update", [operator.add, operator.sub])
def test_a_jitted_step_cannot_apply_a_made_up_update(rng, recipe, update):
    def step(params):
        return jax.tree.map(update, params, jax.tree.map(jnp.zeros_like, params))

    with pytest.raises(TypeError, match=REFUSAL):
        jax.jit(step)({"x": X, "w": stored_weights(rng, 2, 32, 8, recipe)[0]})


def test_nor_can_optax_decay_it(rng):
    optax = pytest.importorskip("optax")
    optimizer = optax.add_decayed_weights(0.1)

    def step(params):
        zeros = jax.tree.map(jnp.zeros_like, params)
        updates, _ = optimizer.update(zeros, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    with pytest.raises(TypeError, match=REFUSAL):
        jax.jit(step)(stored_weights(rng, 2, 32, 8, "blockwise")[0])


def through_scan(x, w):
    def step(carry, _):
        return carry, product(*carry)

    return jax.lax.scan(step, (x, w), length=1)[1].sum()


def through_custom_vjp(x, w):
    identity = jax.custom_vjp(lambda x, w: (x, w))
    identity.defvjp(lambda x, w: ((x, w), None), lambda _, cotangents: (cotangents[0], None))
    x, w = identity(x, w)
    return product(x, jax.lax.stop_gradient(w))


def through_barrier(x, w):
    x, w = jax.lax.optimization_barrier((x, w))
    return product(x, jax.lax.stop_gradient(w))


@pytest.mark.parametrize(
    "loss", [jax.checkpoint(product), through_scan, through_custom_vjp, through_barrier]
)
def test_weights_in_an_argument_of_their_own_pass_through_differentiated_code(cpu, rng, loss):
    w, value = stored_weights(rng, 2, 32, 8, "mxfp4")
    dx = cpu.run(jax.grad(loss), integers(rng, X.shape), w)
    assert_within(dx, value.sum(axis=2).repeat(SIZES, axis=0), 1e-5)


def cast(quantized, leaf_name, dtype):
    return jax.tree.map_with_path(
        lambda path, leaf: leaf.astype(dtype) if path[-1].name == leaf_name else leaf, quantized
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.dequantize(),
        lambda w: sgmm.ragged_dot(X, w, SIZES),
        lambda w: sgmm.scaled_grouped_mm(X, w, SIZES),
        lambda w: sgmm.moe_mlp(X, (w, w), w, SIZES),
        lambda w: sgmm.moe_layer(X, [[0]] * 8, X[:, :1], (w, w), w),
    ],
)
@pytest.mark.parametrize(
    ("leaf", "dtype"),
    [("data", BF16), ("data", np.uint8), ("scale", np.uint8), ("group_scale", BF16)],
)
def test_a_cast_leaf_is_refused_where_it_is_used(rng, use, leaf, dtype):
    w = cast(stored(rng, (2, 32, 32), E2M1, (1, 16), E4M3, (2,))[0].mT, leaf, dtype)
    with pytest.raises(TypeError, match=f"the {leaf} of .* must have dtype.*is_leaf"):
        use(w)


def test_cast_group_sizes_are_refused():
    tokens = sgmm.Quantized(np.ones((8, 4), E4M3), group_scale=[1, 2], group_sizes=SIZES)
    with pytest.raises(TypeError, match="the group_sizes of"):
        cast(tokens, "group_sizes", BF16).dequantize()


def test_cast_prepared_weights_are_refused():
    w = np.ones((2, 32, 8), F32)
    shapes = jax.eval_shape(sgmm.quantize_weights, w)
    prepared = jax.tree.map(lambda leaf: np.ones(leaf.shape, BF16), shapes)
    with pytest.raises(TypeError, match="the data of w_quantized"):
        sgmm.grouped_dense(X, w, SIZES, w_quantized=prepared)
