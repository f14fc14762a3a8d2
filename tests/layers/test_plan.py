"""A layer's plan: what the logger says, and that the fused steps equal their definitions."""

import logging
import traceback
import warnings

import jax
import numpy as np
import pytest
import training
from harness import assert_same_bits
from jax import ShapeDtypeStruct
from jax.extend.core import Primitive
from launches import launches
from oracle import BF16, F32

from jax_sgmm import SlowPathWarning, grouped_dense, moe_layer, quantize, ragged_dot
from jax_sgmm._src.backends import cuda

needs_extension = pytest.mark.skipif(cuda.ffi.kernels is None, reason="needs the CUDA extension")


def logged_plans(caplog, capability, function, *args):
    with caplog.at_level(logging.DEBUG, "jax_sgmm"):
        launches(capability, function, *args)
    return [record.getMessage() for record in caplog.records if record.name == "jax_sgmm"]


@needs_extension
@pytest.mark.parametrize(
    ("capability", "lines"),
    [
        (
            90,
            [
                "forward up: hopper_fp8_projection, with the activation",
                "declined gathering in the up projection: it has 768 columns",
                "declined dact in the down dgrad: the epilogue cannot sum the gradient of b_in",
            ],
        ),
        (80, ["forward up: one GEMM", "no kernel for compute capability 8.0"]),
    ],
)
def test_a_step_logs_one_plan_with_its_reasons(caplog, rng, capability, lines):
    args = training.layer_inputs(rng, 201, 3, 3, 256, 384, BF16)
    (plan,) = logged_plans(caplog, capability, training.layer_step(), *args)
    assert "603 rows of bfloat16 for 3 experts" in plan
    assert all(line in plan for line in lines), plan


@needs_extension
@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_the_plans_of_all_gpus_give_the_same_bits(cpu, rng, recipe):
    """A CPU runs the definitions of Hopper's fused operations."""
    arrays, dy, ids = training.layer_inputs(rng, 60, 2, 2, 128, 128, BF16, bias=False)
    args, results = (training.split_halves(arrays), dy, ids), []
    for capability in (90, 80):
        with cuda.using_capability(capability):
            results.append(cpu.run(training.layer_step(recipe=recipe), *args))
    assert_same_bits(*results)
    expected = training.expected_layer(arrays, dy, ids)
    training.assert_step_within(training.join_halves(results[0]), expected, 0.1 if recipe else 1e-2)


@needs_extension
@pytest.mark.parametrize(("of_w_in", "is_fused"), [("blockwise", True), ("mxfp4", False)])
def test_dact_is_not_fused_where_the_up_dgrad_takes_upcast_rows(of_w_in, is_fused):
    """The epilogue writes only FP8, and a 4-bit `w_in` takes its gradient rows in bfloat16."""

    def stored(recipe, *shape):
        return jax.eval_shape(lambda w: quantize(w, recipe, axis=-2), ShapeDtypeStruct(shape, BF16))

    def dx(x, ids, gates, w_in, w_out):
        return jax.vjp(lambda x: moe_layer(x, ids, gates, w_in, w_out), x)[1](x)

    x, ids = ShapeDtypeStruct((512, 256), BF16), ShapeDtypeStruct((512, 2), np.int32)
    weights = stored(of_w_in, 4, 256, 256), stored("blockwise", 4, 128, 256)
    found = launches(90, dx, x, ids, ShapeDtypeStruct((512, 2), F32), *weights)
    assert any(one.startswith("hidden_gradient") for one in found) != is_fused, found
    assert any(one.startswith("hopper") and "dact" in one for one in found) == is_fused, found


@needs_extension
def test_one_device_binds_no_primitive_deeply_and_runs_no_mesh_code(monkeypatch, rng):
    stacks, bind = [], Primitive.bind

    def recording(*args, **params):
        frames = traceback.walk_stack(None)
        stacks.append(
            [f.f_code.co_filename for f, _ in frames if "jax_sgmm" in f.f_globals["__name__"]]
        )
        return bind(*args, **params)

    monkeypatch.setattr(Primitive, "bind", recording)
    arrays, dy, ids = training.layer_inputs(rng, 202, 3, 3, 256, 128, BF16, bias=False)
    launches(90, training.layer_step(), arrays, dy, ids)
    launches(90, lambda arrays: moe_layer(expert_ids=ids, **arrays), arrays)
    assert 10 < max(map(len, stacks)) <= 20, max(stacks, key=len)
    assert not [name for stack in stacks for name in stack if "/layers/parallel/" in name]


def decode_layer(x, w, **options):
    ids, gates = np.zeros((len(x), 1), np.int32), np.ones((len(x), 1), F32)
    return moe_layer(x, ids, gates, w, w, activation="relu", **options)


@needs_extension
@pytest.mark.parametrize(
    "layer",
    [
        decode_layer,
        lambda x, w, **options: grouped_dense(x, w, [1] * 4, **options),
        lambda x, w, **options: ragged_dot(x, w, [1] * 4, **options),
    ],
)
def test_decoding_warns_if_it_quantizes_the_weights(layer):
    x, w = ShapeDtypeStruct((4, 1024), BF16), ShapeDtypeStruct((4, 1024, 1024), BF16)
    with pytest.warns(SlowPathWarning, match=r"recipe=None, or quantize the weights once"):
        launches(90, layer, x, w)
    with warnings.catch_warnings(action="error", category=SlowPathWarning):
        launches(90, lambda x, w: layer(x, w, recipe=None), x, w)
        launches(90, layer, x, jax.eval_shape(lambda w: quantize(w, axis=-2), w))
        launches(90, jax.vmap(layer, (0, None)), ShapeDtypeStruct((64, 4, 1024), BF16), w)
        launches(90, jax.value_and_grad(lambda x, w: layer(x, w).astype(F32).sum()), x, w)
