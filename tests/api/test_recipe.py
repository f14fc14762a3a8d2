"""`Recipe`: each GEMM takes its own entry's formats."""

import dataclasses
import pickle

import jax
import numpy as np
import oracle
import pytest
import training
from checks import assert_equal, assert_within
from inputs import device_sizes
from layouts import compile_step
from oracle import BF16, F32

from jax_sgmm import Parallel, Recipe, moe_layer, quantize, quantize_weights

MIXED = [
    Recipe("blockwise", wgrad=None),
    Recipe(None, dgrad="blockwise", wgrad="mxfp8"),
    Recipe("blockwise", dgrad=None, wgrad=None),
    Recipe("mxfp4", dgrad="tensorwise", wgrad="rowwise"),
    Recipe("blockwise", dgrad=None),
    Recipe(None, wgrad="blockwise"),
    Recipe("mxfp8", dgrad="blockwise", wgrad="nvfp4"),
]
# Far below the 4e-2 by which one more or one fewer quantized GEMM would show.
BOUND = 1.2e-2


def label(recipe):
    return "-".join(map(str, dataclasses.astuple(recipe)))


def test_it_is_a_value():
    assert Recipe() == Recipe("blockwise", dgrad="blockwise", wgrad="blockwise")
    assert {Recipe(wgrad=None): 1}[pickle.loads(pickle.dumps(Recipe(wgrad=None)))]
    with pytest.raises(AttributeError):
        Recipe().wgrad = None
    with pytest.raises(ValueError, match=r"Recipe's dgrad.*'fp8'"):
        Recipe(dgrad="fp8")
    with pytest.raises(TypeError, match="three GEMMs"):
        quantize(np.ones((4, 4), F32), Recipe())


@pytest.mark.parametrize("name", ["mxfp4", None])
def test_one_name_is_that_name(rng, name):
    arrays, dy, ids = training.layer_inputs(rng, 8, 2, 3, 32, 32)
    one, other = (
        jax.jit(training.layer_step(recipe=recipe)).lower(arrays, dy, ids).as_text()
        for recipe in (name, Recipe(name))
    )
    assert one == other


@pytest.mark.cpu_every(5)
@pytest.mark.parametrize("recipe", MIXED, ids=label)
@pytest.mark.parametrize("step", [training.ragged_dot_step, training.dense_step])
def test_one_projection(platform, rng, step, recipe):
    sizes = device_sizes(130, 0, 37)
    spans = oracle.group_rows(sizes, 180)
    arrays, dy = training.dense_inputs(rng, spans, 180, 256, 144, (BF16, BF16))
    actual = platform.run(step(recipe), arrays, dy, sizes, launches=["product"])
    expected = training.expected_dense(arrays, dy, spans, recipe=dataclasses.astuple(recipe))
    training.assert_step_close(actual, expected, spans, 6e-3)


@pytest.mark.cpu_every(9)
@pytest.mark.parametrize("recipe", MIXED, ids=label)
@pytest.mark.parametrize(("choices", "halves"), [(2, True), (1, False)])
def test_moe_layer(backend, rng, recipe, choices, halves):
    """With gates of one magnitude, the oracle rounds what the layer does."""
    arrays, dy, ids = training.layer_inputs(rng, 200, choices, 3, 256, 128, BF16)
    arrays["gates"] = np.sign(arrays["gates"])
    halves &= recipe.dgrad != "tensorwise"  # whose halves would each have their own scale
    given = training.split_halves(arrays) if halves else arrays
    actual = training.join_halves(backend.run(training.layer_step(recipe=recipe), given, dy, ids))
    expected = training.expected_layer(arrays, dy, ids, recipe=dataclasses.astuple(recipe))
    assert_within(actual.pop("gates"), expected["gates"], 0.25 if "fp4" in label(recipe) else 0.08)
    training.assert_step_within(actual, expected, 4e-2 if "fp4" in label(recipe) else 2 * BOUND)


@pytest.mark.parametrize("recipe", MIXED[:3], ids=label)
def test_16_bit_gemms_take_a_tuned_kernel(gpu_backend, rng, recipe):
    arrays, dy, ids = training.layer_inputs(rng, 200, 2, 3, 256, 128, BF16)
    only_wgrad = recipe.dgrad is not None and recipe.wgrad is None  # which gathers its rows
    kernel = "hopper_16bit_gathered" if only_wgrad else "hopper_16bit"
    with gpu_backend.launching(kernel, never=["portable"]):
        gpu_backend.run(training.layer_step(recipe=recipe), arrays, dy, ids)


@pytest.mark.cpu_every(6)
@pytest.mark.parametrize("recipe", [*MIXED[1:3], Recipe(None), *MIXED[3:6]], ids=label)
def test_quantize_weights_leaves_out_what_is_not_quantized(platform, rng, recipe):
    arrays, dy, ids = training.layer_inputs(rng, 40, 2, 3, 64, 32, BF16, bias=False)
    forward, backward = jax.eval_shape(lambda w: quantize_weights(w, recipe), arrays["w_in"])
    assert (forward is None, backward is None) == (recipe.forward is None, recipe.dgrad is None)

    def prepared(ids, **arrays):
        pairs = [quantize_weights(arrays[name], recipe) for name in ("w_in", "w_out")]
        return moe_layer(expert_ids=ids, **arrays, recipe=recipe, w_quantized=pairs)

    steps = training.with_gradients(prepared), training.layer_step(recipe=recipe)
    jax.tree.map(assert_equal, *(platform.run(step, arrays, dy, ids) for step in steps))


def test_w_quantized_of_another_recipe_is_refused(rng):
    arrays, _, ids = training.layer_inputs(rng, 4, 2, 3, 32, 32, bias=False)
    pair = jax.eval_shape(lambda w: quantize_weights(w, Recipe(dgrad=None)), arrays["w_in"])
    with pytest.raises(ValueError, match="does not go with"):
        jax.eval_shape(lambda q: moe_layer(expert_ids=ids, **arrays, w_quantized=(q, None)), pair)


@pytest.mark.cpu_every(7)
@pytest.mark.parametrize("recipe", MIXED, ids=label)
def test_on_a_mesh(cpu, rng, recipe):
    arrays, dy, ids = training.layer_inputs(rng, 48, 2, 4, 256, 256)
    arrays = training.split_halves(arrays)
    parallel = Parallel(tokens=("a", "b"), experts="b", width="c", fsdp="a")
    run = compile_step("auto", parallel, {"a": 2, "b": 2, "c": 2}, arrays, dy, recipe=recipe)
    expected = training.join_halves(cpu.run(training.layer_step(recipe=recipe), arrays, dy, ids))
    training.assert_step_within(run(ids), expected, BOUND)
