"""Layers whose widths let a GEMM gather its tokens, activate its result and read two weights."""

import inputs
import jax
import numpy as np
import oracle
import pytest
import training
from harness import assert_same_bits
from oracle import BF16, F16, F32, F64, RECIPES
from training import REQUANTIZED_BOUND, expected_layer, join_halves, layer_step, split_halves

from jax_sgmm import moe_layer, moe_mlp

TOKENS, CHOICES, EXPERTS, HIDDEN = 200, 3, 3, 256
DACT_KERNELS = {"blockwise": "hopper_fp8_transposed", None: "hopper_16bit_dact"}


def make_inputs(rng, inner=128, dtype=BF16, **options):
    return training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, HIDDEN, inner, dtype, **options)


def assert_layer_close(actual, expected, recipe, bound=REQUANTIZED_BOUND):
    """The oracle takes a gate's gradient from the expert's output, so it rounds elsewhere."""
    training.assert_step_within({"gates": actual.pop("gates")}, expected, 4 * bound)
    training.assert_step_within(actual, expected, bound if recipe else 6e-3)


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("inner", [128, 384], ids=["gathered", "dispatched"])
@pytest.mark.parametrize("recipe", ["blockwise", None])
@pytest.mark.cpu_every(7)
def test_small_integers_match_bit_for_bit(backend, rng, recipe, inner, halves):
    arrays, _, ids = make_inputs(rng, inner, bias=False)
    arrays["x"], dy = (inputs.integers(rng, (TOKENS, HIDDEN), BF16, 2) for _ in range(2))
    arrays["w_in"] = inputs.paired_signs(rng, EXPERTS, HIDDEN, 2 * inner).astype(BF16)
    arrays["w_out"] = inputs.paired_signs(rng, EXPERTS, HIDDEN, inner).mT.astype(BF16, order="C")
    step, given = layer_step(recipe=recipe, activation="reglu"), split_halves(arrays)
    kernels = ["hopper_fp8_projection" if recipe else "hopper_16bit", DACT_KERNELS[recipe]]
    actual = backend.run(step, given if halves else arrays, dy, ids, launches=kernels)
    exact = expected_layer(arrays, dy, ids, activation="reglu")
    expected = {name: exact[name].astype(actual["y"].dtype).astype(F64) for name in actual}
    training.assert_step_within(join_halves(actual), expected | {"gates": exact["gates"]}, 0)


@pytest.mark.parametrize("activation", [*oracle.ACTIVATIONS, None])
@pytest.mark.parametrize("recipe", ["blockwise", None])
@pytest.mark.cpu_every(11)
def test_every_activation(platform, rng, recipe, activation):
    """Sixteenths make the first product exact, so no value lands on the wrong side of a kink."""
    arrays, dy, ids = make_inputs(rng, gated=oracle.is_gated(activation))
    arrays |= {name: np.rint(arrays[name] * 16) / 16 for name in ("x", "w_in", "b_in")}
    options = {"recipe": recipe, "activation": activation}
    actual = platform.run(layer_step(**options), arrays, dy, ids, launches=["hidden_gradient"])
    assert_layer_close(actual, expected_layer(arrays, dy, ids, **options), recipe)


@pytest.mark.parametrize("activation", [*filter(oracle.is_gated, oracle.ACTIVATIONS)])
@pytest.mark.parametrize(("recipe", "inner"), [("blockwise", 256), ("blockwise", 640), (None, 384)])
@pytest.mark.parametrize("gpu_backend", ["hopper"], indirect=True)
def test_dact_in_the_epilogue_changes_no_bit(gpu_backend, rng, activation, recipe, inner):
    """Only a separate pass gives the gradient of `b_in`."""
    arrays, dy, ids = make_inputs(rng, inner)
    arrays["gates"] = inputs.normal(rng, ids.shape, F32)
    step = layer_step(recipe=recipe, activation=activation)
    apart = gpu_backend.run(step, arrays, dy, ids, launches=["hidden_gradient"])
    options = {"recipe": recipe, "activation": activation, "b_in": arrays.pop("b_in")}
    steps = {DACT_KERNELS[recipe]: layer_step(**options)}
    if recipe:
        steps["hopper_fp8_dact"] = training.two_copies_step(**options)
    for kernel, step in steps.items():
        with gpu_backend.launching(kernel, never=["hidden_gradient"]):
            fused = gpu_backend.run(step, arrays, dy, ids)
        assert_same_bits(fused, {name: apart[name] for name in fused})


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.cpu_every(5)
def test_every_recipe_and_dtype(backend, rng, recipe, dtype):
    """A scale that is no power of two rounds differently on the other side of a gate."""
    arrays, dy, ids = make_inputs(rng, dtype=dtype)
    arrays["gates"] = np.sign(arrays["gates"])
    # Halves would not share a scale for the whole matrix.
    given = arrays if recipe in ("tensorwise", "nvfp4") else split_halves(arrays)
    actual = join_halves(backend.run(layer_step(recipe=recipe), given, dy, ids))
    training.assert_dtypes_follow(actual, arrays)
    expected = expected_layer(arrays, dy, ids, recipe=recipe)
    assert_layer_close(actual, expected, recipe, 8e-2)


@pytest.mark.parametrize("recipe", ["blockwise", None])
@pytest.mark.cpu_every(2)
def test_the_result_does_not_depend_on_what_is_saved(platform, rng, recipe):
    arrays, dy, ids = make_inputs(rng)

    def both(arrays, dy, ids):
        trained = layer_step(recipe=recipe)(arrays, dy, ids)
        return trained["y"], moe_layer(expert_ids=ids, recipe=recipe, **arrays)

    assert_same_bits(*platform.run(both, arrays, dy, ids))


@pytest.mark.parametrize("recipe", ["blockwise", None])
@pytest.mark.cpu_every(2)
def test_the_result_for_sorted_rows_does_not_depend_on_what_is_saved(platform, rng, recipe):
    arrays, _, _ = make_inputs(rng)
    del arrays["gates"]

    def both(arrays, sizes):
        def call(arrays):
            return moe_mlp(group_sizes=sizes, recipe=recipe, **arrays)

        return jax.vjp(call, arrays)[0], call(arrays)

    assert_same_bits(*platform.run(both, arrays, inputs.device_sizes(150, 0, 43)))


@pytest.mark.parametrize("name", ["x", "gates", "w_in", "b_in", "w_out", "b_out"])
@pytest.mark.cpu_every(3)
def test_one_gradient_alone(platform, rng, name):
    arrays, dy, ids = make_inputs(rng)

    def both(arrays, dy, ids):
        _, backward = jax.vjp(
            lambda a: moe_layer(expert_ids=ids, **arrays | {name: a}), arrays[name]
        )
        return backward(dy)[0], layer_step()(arrays, dy, ids)[name]

    alone, together = platform.run(both, arrays, dy, ids)
    training.assert_step_within({name: alone}, {name: together.astype(F64)}, 1e-3)
