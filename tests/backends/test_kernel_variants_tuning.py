"""More kernel variants for the sanitizers: those that convert weights, add adapters or gather."""

import inputs
import numpy as np
import oracle
import pytest
import training
import tuning
from adapters import adapted, with_factors
from checks import assert_groups_close
from gemm_cases import Output, Problem, Side, run_and_check
from inputs import device_sizes
from oracle import BF16, E4M3, E5M2, F16, F32

from jax_sgmm import grouped_dense, moe_layer, scaled_grouped_mm

# Every count of slabs, an empty group, two tiles in a group, and dead rows.
SIZES, ROWS = device_sizes(5, 0, 70, 150, 275, 420), 927
FP8_STEP = ["hopper_fp8_projection", "hopper_fp8_transposed"]


@pytest.mark.parametrize(
    ("step", "kernels"),
    [
        (tuning.Step("blockwise", "blockwise"), FP8_STEP),
        (tuning.Step("blockwise", "blockwise", 16), [*FP8_STEP, "hopper_fp8", "mma_thin"]),
        (tuning.Step("blockwise", "blockwise", 77, halves=True), [*FP8_STEP, "mma_thin"]),
        (tuning.Step("blockwise", None, 5), ["hopper_transposed"]),
        (tuning.Step("mxfp4", "blockwise", 24), ["hopper_mxfp4_prefill", "hopper_transposed"]),
        (tuning.Step("mxfp4", "blockwise"), ["hopper_mxfp4_prefill", "hopper_transposed"]),
        (tuning.Step("int4", "blockwise"), ["hopper_upcast_prefill", "hopper_transposed"]),
        (tuning.Step("int4", None, 70), ["hopper_upcast_prefill", "hopper_transposed"]),
        (tuning.Step("rowwise", "blockwise", 8), ["hopper_transposed", "mma_thin"]),
    ],
    ids=lambda value: repr(value) if isinstance(value, tuning.Step) else "",
)
def test_layers_on_frozen_experts(gpu_backend, rng, step, kernels):
    trained, frozen, dy, values = step.make_inputs(rng, 300, 3, 5, 544, 384)
    ids = rng.choice(np.arange(-1, 5, dtype=np.int32), (300, 3), p=[0.05, 0.01, 0, 0.14, 0.3, 0.5])
    step.check(
        gpu_backend.run(step.call, trained, frozen, dy, ids, launches=kernels), values, dy, ids
    )


@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_layers_that_train_base_and_adapters(gpu_backend, rng, recipe):
    arrays, dy, ids = training.layer_inputs(rng, 420, 3, 2, 272, 640, BF16, bias=False)
    arrays = with_factors(rng, arrays, 20)

    def layer(ids, **arrays):
        return adapted(moe_layer)(expert_ids=ids, recipe=recipe, **arrays)

    kernel = "hopper_fp8_dact" if recipe else "hopper_16bit_dact"
    actual = gpu_backend.run(training.with_gradients(layer), arrays, dy, ids, launches=[kernel])
    expected = training.expected_layer(arrays, dy, ids, recipe=recipe)
    training.assert_step_within(actual, expected, 8e-2 if recipe else 1e-2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("k", "n"), [(64, 37), (37, 64)])
@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_layers_with_adapters_of_a_width_that_is_padded(gpu_backend, rng, recipe, k, n, transposed):
    spans = oracle.group_rows(SIZES, ROWS)
    arrays, dy = training.dense_inputs(rng, spans, ROWS, k, n, (BF16, BF16))
    arrays = with_factors(rng, arrays, 5)

    def layer(sizes, w, **arrays):
        options = {"group_sizes": sizes, "recipe": recipe, "transposed": transposed}
        return adapted(grouped_dense)(w=w.mT if transposed else w, **arrays, **options)

    actual = gpu_backend.run(training.with_gradients(layer), arrays, dy, SIZES)
    training.assert_step_close(
        actual, training.expected_dense(arrays, dy, spans, recipe=recipe), spans, 6e-3
    )


@pytest.mark.parametrize("stored", ["mxfp4", "nvfp4", "mxfp8", "int4", "int4/128"])
def test_prefill_of_bfloat16_tokens(gpu_backend, rng, stored):
    w, value = inputs.stored_weights(rng, len(SIZES), 1184, 264, stored)
    x, spans = inputs.varied(rng, (ROWS, 1184), BF16), oracle.group_rows(SIZES, ROWS)
    actual = gpu_backend.run(scaled_grouped_mm, x, w, SIZES, launches=["hopper_upcast_prefill"])
    assert_groups_close(actual, oracle.dense(x, value, spans)[0], spans)


@pytest.mark.parametrize("rank", [8, 24, 64])
@pytest.mark.parametrize(
    "wide", [Side("blockwise"), Side("mxfp8", E4M3), Side("rowwise", E5M2)], ids=repr
)
def test_thin_gemms(gpu, rng, wide, rank):
    thin, outputs = Side(None, BF16), [Output(BF16), Output(F16, bias=True), Output(F32, bias=True)]
    problems = [
        Problem("m_grouped", wide, thin, len(SIZES), ROWS, 400, rank),
        Problem("k_grouped", wide, thin, len(SIZES), ROWS, 264, rank),
        Problem("k_grouped", thin, wide, len(SIZES), ROWS, rank, 264),
    ]
    with gpu.launching(never=["portable", "hopper_16bit", "mma_upcast"]):
        run_and_check(gpu, rng, [(problem, outputs, SIZES) for problem in problems], ["mma_thin"])


@pytest.mark.parametrize("form", ["joined", "halves", "transposed"])
def test_layers_that_gather_bfloat16_tokens(gpu_backend, rng, form):
    """Groups end at every place within a step of wgrad, and the width within a box."""
    arrays, dy, ids = training.layer_inputs(rng, 420, 3, 9, 336, 128, BF16, bias=False)
    ids[ids == 1], ids[:200, 0], ids[ids == 7], ids[5, 1] = 2, 3, -1, 7

    def as_stored(named):
        is_transposed = form == "transposed"
        return {name: x.mT if is_transposed and x.ndim == 3 else x for name, x in named.items()}

    given = training.split_halves(arrays) if form == "halves" else as_stored(arrays)
    step = training.layer_step(recipe=None, transposed=form == "transposed")
    actual = gpu_backend.run(step, given, dy, ids, launches=["hopper_16bit_gathered"])
    expected = training.expected_layer(arrays, dy, ids, recipe=None)
    training.assert_step_within(as_stored(training.join_halves(actual)), expected, 1e-2)
