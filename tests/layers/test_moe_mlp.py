"""`moe_mlp`: its values, its gradients and what it keeps for them."""

import inputs
import jax
import jax.test_util
import numpy as np
import oracle
import pytest
import training
from checks import assert_groups_close
from inputs import device_sizes
from oracle import BF16, E4M3, F32, F64, RECIPES
from training import REQUANTIZED_BOUND, expected_from, join_halves, split_halves, with_gradients

from jax_sgmm import grouped_dense, moe_mlp, quantize_weights

SIZES = device_sizes(37, 0, 130, 1, 100)
ROWS = 300
SPANS = oracle.group_rows(SIZES, ROWS)


def make_inputs(rng, hidden=128, inner=72, dtype=F32, spans=SPANS, **options):
    x, dy = (inputs.poisoned(inputs.normal(rng, (ROWS, hidden), dtype), spans) for _ in range(2))
    return {"x": x, **training.mlp_weights(rng, len(spans), hidden, inner, dtype, **options)}, dy


def mlp_step(**options):
    def mlp(sizes, offset=None, **arrays):
        return moe_mlp(group_sizes=sizes, group_offset=offset, **arrays, **options)

    return with_gradients(mlp)


def expected_mlp(arrays, dy, spans=SPANS, **options):
    return expected_from(oracle.mlp(spans=spans, **arrays, **options), dy)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.cpu_every(5)
def test_every_recipe(backend, rng, recipe):
    arrays, dy = make_inputs(rng, 200, 136)
    actual = backend.run(
        mlp_step(recipe=recipe), arrays, dy, SIZES, launches=["quantize", "product"]
    )
    training.assert_step_within(actual, expected_mlp(arrays, dy, recipe=recipe), REQUANTIZED_BOUND)


def test_every_activation_without_a_recipe(platform, rng):
    """Sixteenths make the first product exact, so no value lands on the wrong side of a kink."""
    for activation in platform.sample(oracle.ACTIVATIONS, 2, rng):
        arrays, dy = make_inputs(rng, 48, 43, gated=oracle.is_gated(activation))
        arrays = {name: np.rint(array * 16) / 16 for name, array in arrays.items()}
        actual = platform.run(mlp_step(recipe=None, activation=activation), arrays, dy, SIZES)
        training.assert_step_close(actual, expected_mlp(arrays, dy, activation=activation), SPANS)


@pytest.mark.parametrize(("hidden", "inner"), [(256, 128), (200, 43)])
@pytest.mark.cpu_every(2)
def test_gradients_stay_near_the_unquantized_ones(backend, rng, hidden, inner):
    """Each result has passed through three or four FP8 products, of about 4e-2 each."""
    arrays, dy = make_inputs(rng, hidden, inner, BF16)
    actual = backend.run(mlp_step(), arrays, dy, SIZES, launches=["hopper_fp8"])
    training.assert_dtypes_follow(actual, arrays)
    training.assert_step_within(actual, expected_mlp(arrays, dy), 8e-2)


@pytest.mark.parametrize(("recipe", "activation"), [("blockwise", "reglu"), ("mxfp8", "relu")])
@pytest.mark.cpu_every(2)
def test_small_integers_match_bit_for_bit(backend, rng, recipe, activation):
    x, dy = (inputs.poisoned(inputs.integers(rng, (ROWS, 256), largest=2), SPANS) for _ in range(2))
    arrays = {
        "x": x,
        "w_in": inputs.paired_signs(rng, 5, 256, 256 if activation == "reglu" else 128),
        "w_out": np.ascontiguousarray(inputs.paired_signs(rng, 5, 256, 128).mT),
        "b_out": inputs.integers(rng, (5, 256)),
    }
    actual = backend.run(mlp_step(recipe=recipe, activation=activation), arrays, dy, SIZES)
    training.assert_step_within(actual, expected_mlp(arrays, dy, activation=activation), 0)


def test_finite_differences_in_float64(cpu, rng):
    arrays = {"x": rng.normal(size=(9, 4)), **training.mlp_weights(rng, 3, 4, 3, F64)}
    mlp = jax.jit(lambda arrays: moe_mlp(group_sizes=[3, 0, 5], recipe=None, **arrays))
    with jax.enable_x64(True):
        jax.test_util.check_grads(mlp, (arrays,), order=2, modes=["rev"], atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("recipe", ["blockwise", None])
@pytest.mark.cpu_every(2)
def test_it_equals_two_dense_layers(backend, rng, recipe):
    arrays, dy = make_inputs(rng, 256, 128, BF16)

    def two_layers(sizes, x, w_in, w_out, b_in, b_out):
        hidden = grouped_dense(x, w_in, sizes, bias=b_in, activation="swiglu", recipe=recipe)
        return grouped_dense(hidden, w_out, sizes, bias=b_out, recipe=recipe)

    def both(*args):
        return mlp_step(recipe=recipe)(*args), with_gradients(two_layers)(*args)

    fused, separate = backend.run(both, arrays, dy, SIZES)
    training.assert_step_close(fused, jax.tree.map(lambda x: x.astype(F64), separate), SPANS)


@pytest.mark.parametrize(("recipe", "inner"), [("blockwise", 128), (None, 43)])
@pytest.mark.cpu_every(2)
def test_gate_and_up_as_a_tuple(backend, rng, recipe, inner):
    arrays, dy = make_inputs(rng, 136, inner)
    actual = backend.run(mlp_step(recipe=recipe), split_halves(arrays), dy, SIZES)
    expected = expected_mlp(arrays, dy, recipe=recipe)
    training.assert_step_within(
        join_halves(actual), expected, REQUANTIZED_BOUND if recipe else 1e-3
    )


@pytest.mark.parametrize("as_tuple", [True, False])
@pytest.mark.cpu_every(2)
def test_w_quantized_gives_the_same_results(backend, rng, as_tuple):
    arrays, dy = make_inputs(rng, dtype=BF16)
    arrays = split_halves(arrays) if as_tuple else arrays
    # On Blackwell, given weights with float scales take other kernels, which add in another order.
    recipe = "mxfp8" if backend.name == "blackwell" else "blockwise"

    def both(arrays, dy, sizes):
        prepared = tuple(quantize_weights(arrays[name], recipe) for name in ("w_in", "w_out"))
        steps = mlp_step(recipe=recipe), mlp_step(recipe=recipe, w_quantized=prepared)
        return [step(arrays, dy, sizes) for step in steps]

    jax.tree.map(np.testing.assert_array_equal, *backend.run(both, arrays, dy, SIZES))


@pytest.mark.parametrize(("stored_as", "recipe"), [("blockwise", "blockwise"), ("mxfp4", None)])
@pytest.mark.cpu_every(2)
def test_frozen_quantized_weights(backend, rng, stored_as, recipe):
    x, dy = (inputs.poisoned(inputs.normal(rng, (ROWS, 160), BF16), SPANS) for _ in range(2))
    w_in, in_value = inputs.stored_weights(rng, 5, 160, 192, stored_as)
    w_out, out_value = inputs.stored_weights(rng, 5, 96, 160, stored_as)

    def mlp(sizes, w_in, w_out, x):
        return moe_mlp(x, w_in, w_out, sizes, recipe=recipe)

    actual = backend.run(
        with_gradients(mlp), {"x": x}, dy, SIZES, w_in, w_out, launches=["product"]
    )
    arrays = {"x": x, "w_in": in_value, "w_out": out_value}
    expected = expected_mlp(arrays, dy, recipe=recipe, frozen=True)
    training.assert_step_within(actual, expected, REQUANTIZED_BOUND if recipe else 5e-3)


def test_other_experts_rows_are_dead(backend, rng):
    """Buffers inside the layer may be left unwritten there, but no result may show it."""
    spans = SPANS[1:4]
    arrays, dy = make_inputs(rng, spans=spans)
    actual = backend.run(mlp_step(), arrays, dy, SIZES, np.int32(1), launches=["product"])
    expected = expected_mlp(arrays, dy, spans, recipe="blockwise")
    training.assert_step_close(actual, expected, spans, 2 * REQUANTIZED_BOUND)


def test_without_differentiation(backend, rng):
    arrays, _ = make_inputs(rng, dtype=BF16)
    actual = backend.run(lambda a, s: moe_mlp(group_sizes=s, **a), arrays, SIZES)
    expected, _ = oracle.mlp(spans=SPANS, recipe="blockwise", **arrays)
    assert_groups_close(actual, expected, SPANS, 2 * REQUANTIZED_BOUND)


def test_residuals_that_are_only_multiplied_are_fp8():
    rows, hidden, inner = 4096, 512, 384
    shapes = (rows, hidden), (2, hidden, 2 * inner), (2, inner, hidden)
    arrays = [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes]

    def residuals(*arrays):
        return jax.tree.leaves(jax.vjp(lambda *a: moe_mlp(*a, [2000, 2000]), *arrays)[1])

    large = [leaf for leaf in jax.eval_shape(residuals, *arrays) if leaf.size > rows * 32]
    assert [leaf.shape for leaf in large if leaf.dtype != E4M3] == [(rows, 2 * inner)]
    one_copy_of_each = rows * (hidden + inner) + 6 * hidden * inner
    assert sum(leaf.size for leaf in large if leaf.dtype == E4M3) < 1.1 * one_copy_of_each


def test_the_gradient_of_w_out_needs_only_the_hidden_rows():
    shapes = (4096, 512), (2, 512, 768), (2, 384, 512)

    def residuals(x, w_in, w_out):
        return jax.tree.leaves(jax.vjp(lambda w: moe_mlp(x, w_in, w, [2000, 2000]), w_out)[1])

    saved = jax.eval_shape(residuals, *(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes))
    large = [(leaf.shape[1:], leaf.dtype) for leaf in saved if leaf.size > 4096 * 32]
    assert large == [((384, 128), E4M3)]


@pytest.mark.cpu
def test_tokens_are_quantized_along_their_rows_only_for_a_gradient(rng):
    arrays, dy = make_inputs(rng, hidden=200)
    forward = jax.jit(lambda arrays: moe_mlp(group_sizes=SIZES, **arrays)).lower(arrays)
    training_step = jax.jit(mlp_step()).lower(arrays, dy, SIZES)
    tiled_tokens = f"<{ROWS // 128 + len(SIZES)}x200x128xf8E4M3FN>"
    assert tiled_tokens in training_step.as_text()
    assert tiled_tokens not in forward.as_text()
