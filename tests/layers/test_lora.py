"""`LoRA` as a weight of the layers, on one device."""

import functools
import pickle

import adapters
import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import training
from adapters import adapted, with_factors
from checks import assert_equal, assert_within
from harness import assert_same_bits
from jax.test_util import check_grads
from oracle import BF16, F16, F32, F64
from training import REQUANTIZED_BOUND, expected_layer

from jax_sgmm import (
    LoRA,
    Recipe,
    grouped_dense,
    moe_layer,
    moe_mlp,
    quantize_weights,
    ragged_dot,
    scan_layers,
)

pytestmark = pytest.mark.filterwarnings("error::jax_sgmm.SlowPathWarning")

EXPERTS, CHOICES = 3, 2
SIZES = inputs.device_sizes(150, 0, 37)
ROWS = 200
SPANS = oracle.group_rows(SIZES, ROWS)
FACTORS = ("lora_a_in", "lora_b_in", "lora_a_out", "lora_b_out")


def step_of(layer, routing="expert_ids", **options):
    """`(trained, dy, routing, frozen) -> {"y": ..., name: gradient}`."""

    def run(route, frozen=None, **trained):
        return adapted(layer)(**{routing: route}, **trained, **(frozen or {}), **options)

    return training.with_gradients(run)


def layer_inputs(rng, dtype=F32, tokens=90, hidden=72, inner=40, rank=5, **options):
    arrays, dy, ids = training.layer_inputs(
        rng, tokens, CHOICES, EXPERTS, hidden, inner, dtype, **options
    )
    return with_factors(rng, arrays, rank), dy, ids


def assert_all_within(actual, expected, bound):
    for name, value in actual.items():
        check = functools.partial(assert_within, bound=bound, name=name)
        jax.tree.map(lambda one, other, check=check: check(one, other), value, expected[name])


def test_it_stands_for_the_sum(backend, rng):
    """The reference multiplies by `base + a @ b`, and takes its gradient through the chain rule."""
    arrays, dy, ids = layer_inputs(rng)
    merged = {name: array for name, array in arrays.items() if name not in FACTORS}
    factors = {
        side: [arrays[f"lora_{f}_{side}"].astype(F64) for f in "ab"] for side in ("in", "out")
    }
    merged |= {f"w_{side}": merged[f"w_{side}"] + a @ b for side, (a, b) in factors.items()}
    run = backend.compile(step_of(moe_layer, recipe=None), arrays, dy, ids)
    for routing in (ids, np.full_like(ids, 1), np.full_like(ids, -1)):
        expected = expected_layer(merged, dy, routing)
        for side, (a, b) in factors.items():
            dw = expected[f"w_{side}"]
            expected |= {f"lora_a_{side}": dw @ b.mT, f"lora_b_{side}": a.mT @ dw}
        assert_all_within(run(arrays, dy, routing), expected, 1e-4)


@pytest.mark.cpu_every(12)
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("recipe", [*oracle.RECIPES, None, ("blockwise", None, "mxfp8")], ids=str)
def test_the_factors_are_never_quantized(backend, rng, recipe, dtype):
    """The oracle rounds only the rows and the base, so a rounded factor would be far outside."""
    arrays, dy = training.dense_inputs(rng, SPANS, ROWS, 160, 96, (dtype, dtype), bias=True)
    arrays = with_factors(rng, arrays | {"w": arrays["w"] / 16}, rank=12)
    arrays["w"] = arrays["w"].astype(dtype)
    given = (
        Recipe(recipe[0], dgrad=recipe[1], wgrad=recipe[2]) if isinstance(recipe, tuple) else recipe
    )
    step = step_of(grouped_dense, "group_sizes", recipe=given)
    actual = backend.run(step, arrays, dy, SIZES, launches=["product"])
    training.assert_dtypes_follow(actual, arrays)
    expected = training.expected_dense(arrays, dy, SPANS, recipe=recipe)
    training.assert_step_close(actual, expected, SPANS, 5e-3 if dtype == BF16 else 2e-3)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("tokens", [200, 45], ids=["training", "decode"])
@pytest.mark.parametrize("recipe", ["blockwise", None])
@pytest.mark.parametrize("form", [*oracle.RECIPES, "int4"])
@pytest.mark.filterwarnings("ignore::jax_sgmm.SlowPathWarning")
def test_quantized_bases(backend, rng, form, recipe, tokens):
    arrays, dy, ids = layer_inputs(rng, BF16, tokens, 256, 128, rank=16, bias=False)
    bases = {}
    for name in ("w_in", "w_out"):
        bases[name], arrays[name] = inputs.stored_weights(rng, *arrays[name].shape, form)
    trained = {name: array for name, array in arrays.items() if name not in bases}

    def step_and_inference(trained, dy, ids, bases):
        served = adapted(moe_layer)(expert_ids=ids, **trained, **bases, recipe=recipe)
        return step_of(moe_layer, recipe=recipe)(trained, dy, ids, bases), served

    actual, served = backend.run(step_and_inference, trained, dy, ids, bases)
    expected = expected_layer(arrays, dy, ids, recipe=recipe, frozen=True)
    assert_equal(served, actual["y"])
    assert_within(actual["y"], expected["y"], REQUANTIZED_BOUND)
    # The oracle takes the gates' gradient from each expert's output, which is rounded otherwise.
    assert_within(actual.pop("gates"), expected["gates"], 0.15 if recipe else 2e-2)
    assert_all_within(actual, expected, 5e-2 if recipe else 1.5e-2)


@pytest.mark.cpu_every(4)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("gate_rank", [2, 0], ids=["both halves", "up alone"])
@pytest.mark.parametrize(("recipe", "dtype"), [("blockwise", BF16), (None, F16)], ids=str)
def test_gate_and_up_have_their_own(backend, rng, recipe, dtype, gate_rank, transposed):
    arrays, dy, ids = layer_inputs(rng, dtype, 200, 128, 128)
    arrays = adapters.with_separate_halves(arrays, gate_rank)
    given, expected = (
        adapters.split_halves(named, gate_rank)
        for named in (arrays, expected_layer(arrays, dy, ids, recipe=recipe))
    )
    for named in (given, expected):
        if not gate_rank:
            named |= {name: (None, named[name][1]) for name in FACTORS[:2]}
        if transposed:
            named |= {name: jax.tree.map(lambda w: w.mT, named[name]) for name in ("w_in", "w_out")}
    actual = backend.run(step_of(moe_layer, recipe=recipe, transposed=transposed), given, dy, ids)
    assert_all_within(actual, expected, 7e-2 if recipe else 3e-3)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("activation", ["a function", "gelu", "clamped_swiglu", None])
@pytest.mark.parametrize("layer", [moe_layer, moe_mlp], ids=lambda layer: layer.__name__)
def test_activations(platform, rng, layer, activation):
    named = "relu" if activation == "a function" else activation
    arrays, dy, ids = layer_inputs(rng, tokens=ROWS, gated=oracle.is_gated(named))
    options = {"activation": jax.nn.relu if named == "relu" else named, "recipe": None}
    if layer is moe_layer:
        actual = platform.run(step_of(layer, **options), arrays, dy, ids)
        expected = expected_layer(arrays, dy, ids, activation=named)
    else:
        del arrays["gates"]
        arrays["x"], dy = inputs.poisoned(arrays["x"], SPANS), inputs.poisoned(dy, SPANS)
        actual = platform.run(step_of(layer, "group_sizes", **options), arrays, dy, SIZES)
        expected = training.expected_from(oracle.mlp(spans=SPANS, activation=named, **arrays), dy)
    assert_all_within(actual, expected, 1e-4)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("name", [*FACTORS, "x", "gates"])
@pytest.mark.parametrize("weights", [("w_in", "w_out"), ("w_in",), ("w_out",)], ids="+".join)
def test_one_gradient_alone(platform, rng, weights, name):
    """The widths suit the fused GEMMs, which a projection without an adapter keeps."""
    arrays, dy, ids = training.layer_inputs(rng, 200, CHOICES, EXPERTS, 128, 128, BF16, bias=False)
    arrays = with_factors(rng, arrays, 4, weights=weights)
    if name not in arrays:
        name = f"w_{name.rpartition('_')[2]}"
    others = {other: array for other, array in arrays.items() if other != name}
    actual = platform.run(step_of(moe_layer), {name: arrays[name]}, dy, ids, others)
    assert_all_within(actual, expected_layer(arrays, dy, ids, recipe="blockwise"), 7e-2)


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize("rank", [0, 1, 130])
@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_any_rank(backend, rng, recipe, rank):
    arrays, dy = training.dense_inputs(rng, SPANS, ROWS, 72, 40, (BF16, BF16))
    arrays = with_factors(rng, arrays, rank, BF16)
    actual = backend.run(step_of(grouped_dense, "group_sizes", recipe=recipe), arrays, dy, SIZES)
    expected = training.expected_dense(arrays, dy, SPANS, recipe=recipe)
    training.assert_step_close(actual, expected, SPANS, 8e-3)


def test_every_bit_of_a_factor_meets_fp8_tokens(backend, rng):
    """Each token picks one row of `a`, whose values span a factor of 2^13, and `b` copies it."""
    size = np.exp2(rng.uniform(-13, 0, (1, 128, 16)))
    a = (size * rng.choice([-1, 1], size.shape)).astype(BF16)
    weight = LoRA(np.zeros((1, 128, 16), BF16), a, np.eye(16, dtype=BF16)[None])
    y = backend.run(lambda x, w: grouped_dense(x, w, [128]), np.eye(128, dtype=BF16), weight)
    assert_equal(y, a[0])


def test_an_update_below_the_results_precision_is_not_lost(backend, rng):
    """It moves each result by at most an eighth of a step, so only their mean can show it."""
    x = abs(inputs.normal(rng, (ROWS, 128), BF16))
    base, _ = inputs.stored_weights(rng, 1, 128, 256, "blockwise")
    a, b = np.full((1, 128, 1), 2.0**-7, F32), np.full((1, 1, 256), 2.0**-12, F32)

    def both(x, base, a, b):
        return [grouped_dense(x, w, [ROWS]).astype(F32) for w in (base, LoRA(base, a, b))]

    without, adapted_result = backend.run(both, x, base, a, b)
    is_coarse = (abs(without) >= 0.25) & (abs(without) < 2)
    update = np.broadcast_to(x.astype(F64) @ a[0] @ b[0], without.shape)
    moved = (adapted_result - without)[is_coarse].mean()
    assert moved == pytest.approx(update[is_coarse].mean(), rel=0.2)


@pytest.mark.cpu_every(0)
def test_a_token_without_experts_reaches_nothing(backend, rng):
    arrays, dy, ids = layer_inputs(rng, BF16)
    ids[7] = -1
    run = backend.compile(step_of(moe_layer), arrays, dy, ids)
    clean = run(arrays, dy, ids)
    arrays["x"][7] = arrays["gates"][7] = dy[7] = np.nan
    assert_same_bits(run(arrays, dy, ids), clean)


@pytest.mark.cpu_every(0)
def test_w_quantized_serves_the_base(platform, rng):
    arrays, dy, ids = layer_inputs(rng, BF16)

    def both(arrays, dy, ids):
        w_in = LoRA(arrays["w_in"], arrays["lora_a_in"], arrays["lora_b_in"])
        once = {"w_quantized": (quantize_weights(w_in), quantize_weights(arrays["w_out"]))}
        return [step_of(moe_layer)(arrays, dy, ids, frozen) for frozen in ({}, once)]

    assert_same_bits(*platform.run(both, arrays, dy, ids))


@pytest.mark.parametrize("order", [1, 2])
def test_check_grads(cpu, rng, order):
    arrays, _, ids = layer_inputs(rng, tokens=6, hidden=8, inner=4, rank=2)
    with jax.enable_x64():
        arrays = jax.tree.map(lambda array: jnp.asarray(array.astype(F64)), arrays)
        layer = jax.jit(lambda arrays: adapted(moe_layer)(expert_ids=ids, **arrays, recipe=None))
        check_grads(layer, (arrays,), order, modes=["rev"], eps=1e-6)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("mapped", [("x", "gates"), FACTORS], ids=["tokens", "adapters"])
@pytest.mark.parametrize("recipe", ["blockwise", "tensorwise", None])
def test_vmap(platform, rng, recipe, mapped):
    arrays, dy, ids = layer_inputs(rng)
    arrays["gates"][:] = 1  # since a scale for a whole group does not commute with unequal gates
    members = [arrays, arrays | {name: arrays[name][::-1] * 2 for name in mapped}]
    batch = arrays | {name: np.stack([member[name] for member in members]) for name in mapped}
    axes = {name: 0 if name in mapped else None for name in arrays}

    def layer(ids, **arrays):
        run = functools.partial(adapted(moe_layer), expert_ids=ids, recipe=recipe)
        return jax.vmap(lambda arrays: run(**arrays), (axes,))(arrays)

    actual = platform.run(training.with_gradients(layer), batch, np.stack([dy, dy]), ids)
    each = [expected_layer(member, dy, ids, recipe=recipe) for member in members]
    expected = {name: np.stack([one[name] for one in each]) for name in actual}
    expected |= {name: expected[name].sum(axis=0) for name in arrays if name not in mapped}
    assert_within(actual.pop("gates"), expected["gates"], 0.15 if recipe else 1e-4)
    assert_all_within(actual, expected, 7e-2 if recipe else 1e-4)


@pytest.mark.parametrize("scan", [scan_layers, jax.lax.scan], ids=["scan_layers", "scan"])
def test_a_checkpointed_stack_of_layers(platform, rng, scan):
    x, dy = (inputs.poisoned(inputs.normal(rng, (ROWS, 64)), SPANS, 0) for _ in range(2))
    bases, values = zip(
        *(inputs.stored_weights(rng, 3, 64, 64, "mxfp4") for _ in range(2)), strict=True
    )
    layers = [with_factors(rng, {"w": value}, 4) for value in values]
    stacked = {name: np.stack([layer[name] for layer in layers]) for name in ("lora_a", "lora_b")}

    def model(base, *, x, lora_a, lora_b):
        layer = jax.checkpoint(lambda x, w: (grouped_dense(x, w, SIZES, recipe=None), None))
        return scan(layer, x, LoRA(base, lora_a, lora_b))[0]

    base = jax.tree.map(lambda *leaves: np.stack(leaves), *bases)
    actual = platform.run(training.with_gradients(model), {"x": x, **stacked}, dy, base)
    middle, first = oracle.dense(x, spans=SPANS, **layers[0])
    y, second = oracle.dense(middle, spans=SPANS, **layers[1])
    outer = second(dy)
    inner = first(outer["x"])
    expected = {name: np.stack([inner[name], outer[name]]) for name in stacked}
    assert_all_within(actual, expected | {"y": y, "x": inner["x"]}, 1e-4)


def test_it_survives_pickle_and_export(cpu, rng):
    arrays = with_factors(rng, {"w": inputs.normal(rng, (3, 8, 8))}, 2)
    x = inputs.normal(rng, (ROWS, 8))
    weight = pickle.loads(pickle.dumps(LoRA(*arrays.values())))
    layer = jax.jit(lambda x, w: grouped_dense(x, w, SIZES, recipe=None))
    restored = jax.export.deserialize(jax.export.export(layer)(x, weight).serialize())
    assert_within(
        np.asarray(restored.call(x, weight)), oracle.dense(x, spans=SPANS, **arrays)[0], 1e-5
    )


BASE, A, B = np.ones((3, 8, 6), F32), np.ones((3, 8, 2), F32), np.ones((3, 2, 6), F32)


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (LoRA(BASE, A.mT, B), ValueError, r"w\.a must have shape \(3, 8, r\).* has \(3, 2, 8\)"),
        (LoRA(BASE, A[0], B), ValueError, r"w\.a must have shape \(3, 8, r\).* has \(8, 2\)"),
        (LoRA(BASE, A, B.mT), ValueError, r"w\.b must have shape \(3, 2, 6\).* has \(3, 6, 2\)"),
        (LoRA(BASE, A, B[:, :1]), ValueError, r"w\.b must have shape \(3, 2, 6\).* rank 2"),
        (LoRA(BASE.mT, A, B), ValueError, r"w\.base must have shape \(3, 8, 8\)"),
        (LoRA(BASE, A.astype(np.int32), B), TypeError, r"w\.a must have dtype"),
        (LoRA(BASE, A, None), TypeError, r"w\.b must be a JAX or NumPy array"),
        (LoRA((BASE, BASE), A, B), TypeError, "give gate and up a LoRA each"),
        (LoRA(LoRA(BASE, A, B), A, B), TypeError, "along their rank"),
    ],
)
def test_a_wrong_adapter_is_refused(weight, error, message):
    with pytest.raises(error, match=message):
        grouped_dense(np.ones((4, 8), F32), weight, [1, 1, 2])


def test_ragged_dot_names_the_layer_that_takes_it():
    with pytest.raises(TypeError, match=r"rhs is a LoRA.*grouped_dense"):
        ragged_dot(np.ones((4, 8), F32), LoRA(BASE, A, B), [1, 1, 2])
