"""Layers on few tokens, which a GPU runs as one call of the streaming kernels."""

import functools
import itertools

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import assert_equal, assert_groups_close, assert_within
from harness import assert_same_bits
from jax.sharding import Mesh
from oracle import BF16, F16, F32
from serving import Layer

from jax_sgmm import Parallel, Quantized, moe_layer, moe_mlp

FP8, MXFP4 = Layer("blockwise", "blockwise", BF16, "swiglu"), Layer("mxfp4", None, BF16, "swiglu")
SWAPPED = FP8, MXFP4._replace(recipe="blockwise"), MXFP4, MXFP4._replace(stored="int4")
QUANTIZED = (
    *((name, None) for name in (*oracle.RECIPES, "int4")),
    *((name, "blockwise") for name in ("blockwise", "rowwise", "mxfp4", "int4")),
    *((name, "mxfp8") for name in ("mxfp8", "nvfp4")),
)
STAGED = ("sort", "combine", "quantize", "quantize_gathered", "mma_decode", "hopper_fp8_decode")


def run(platform, layer, given, ids):
    with platform.launching("decode_layer", never=STAGED):
        return platform.run(layer.call, given, ids)


def routing(rng, tokens, choices, experts):
    return rng.integers(-1, experts + 1, (tokens, choices), np.int32)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(("stored", "recipe"), [(None, None), *QUANTIZED])
@pytest.mark.cpu_every(7)
def test_every_format(platform, rng, stored, recipe, dtype):
    layer = Layer(stored, recipe, dtype, "swiglu", halves=dtype == F16, bias=recipe is None)
    (given, values), ids = layer.make_inputs(rng, 19, 3, 7, 736, 224), routing(rng, 19, 3, 7)
    layer.check(run(platform, layer, given, ids), values, ids)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(("stored", "recipe"), [*QUANTIZED, ("int4/64", None), ("int4/128", None)])
def test_every_format_of_the_gemv(gpu_backend, rng, stored, recipe, dtype):
    """K ends inside a step, and where the GEMV allows it, rows of scales start inside a word."""
    layer = Layer(stored, recipe, dtype, "swiglu", halves=dtype == F16, bias=recipe is None)
    widths = (1216, 704) if stored in ("int4", "nvfp4") else (1184, 672)
    given, values = layer.make_inputs(rng, 3, 4, 5, *widths)
    ids = np.array([[4, -1, 0, 4], [5, -1, -1, 5], [1, 0, 2, 3]], np.int32)
    actual = gpu_backend.run(layer.call, given, ids, launches=["gemv_decode_layer"])
    layer.check(actual, values, ids)


@pytest.mark.parametrize(
    ("tokens", "choices", "hidden", "width"),
    [(1, 1, 32, 32), (1, 16, 4384, 64), (16, 1, 14336, 96), (2, 4, 96, 3584)],
    ids=["idle_ctas", "many_parts", "longest_token", "longest_hidden_rows"],
)
@pytest.mark.parametrize("layer", [MXFP4, FP8], ids=["mxfp4", "fp8"])
def test_the_gemvs_extremes(gpu_backend, rng, layer, tokens, choices, hidden, width):
    layer = layer._replace(recipe="blockwise", bias=True)
    given, values = layer.make_inputs(rng, tokens, choices, 2, hidden, width)
    ids = rng.integers(2, size=(tokens, choices), dtype=np.int32)
    actual = gpu_backend.run(layer.call, given, ids, launches=["gemv_decode_layer"])
    layer.check(actual, values, ids)


@pytest.mark.parametrize("activation", [*oracle.ACTIVATIONS, None])
@pytest.mark.parametrize("tokens", [5, 13], ids=["gemv", "streamed"])
@pytest.mark.cpu_every(13)
def test_every_activation(platform, rng, activation, tokens):
    layer, ids = FP8._replace(activation=activation, bias=True), routing(rng, tokens, 2, 3)
    given, values = layer.make_inputs(rng, tokens, 2, 3, 256, 144)
    layer.check(run(platform, layer, given, ids), values, ids)


@pytest.mark.cpu_every(19)
@pytest.mark.parametrize(("tokens", "experts"), [(32, 3), (60, 4), (200, 150)])
@pytest.mark.parametrize(
    ("activation", "halves"), [("clamped_swiglu", True), ("swiglu", False), ("srelu", False)]
)
@pytest.mark.parametrize(
    "layer", [*SWAPPED, *(MXFP4._replace(stored=f"int4/{k}") for k in (64, 128))], ids=repr
)
def test_layers_of_swapped_gemms(backend, rng, layer, activation, halves, tokens, experts):
    """K is several chunks of scales and a part of a step, and one expert has most of the rows."""
    layer = layer._replace(activation=activation, halves=halves, bias=halves)
    width = 384 if layer.stored == "blockwise" and activation == "swiglu" else 288
    given, values = layer.make_inputs(rng, tokens, 2, experts, 928 if experts < 9 else 96, width)
    ids = routing(rng, tokens, 2, experts)
    ids[:, 1] = np.where(rng.random(tokens) < 0.9, 2, ids[:, 1])
    layer.check(backend.run(layer.call, given, ids, launches=["swapped_decode_layer"]), values, ids)


@pytest.mark.parametrize("activation", ["swiglu", "srelu"])
@pytest.mark.parametrize("layer", SWAPPED, ids=repr)
def test_the_down_gemm_may_start_before_the_up_gemm_ends(gpu, rng, layer, activation):
    """The up GEMM has several long tiles for each SM, so that some hidden rows are ready early."""
    layer = layer._replace(activation=activation)
    given, values = layer.make_inputs(rng, 1900, 2, 3, 1024, 640)
    for name in ("w_in", "w_out"):  # 120 experts, of which the oracle needs only three
        stored = given[name].mT
        data, scale = (np.repeat(array, 40, axis=0) for array in (stored.data, stored.scale))
        given[name] = Quantized(data, scale, block=stored.block).mT
    ids = routing(rng, 1900, 2, 120)
    layer.check(run(gpu, layer, given, ids), values, ids // 40)


@pytest.mark.parametrize("layer", SWAPPED, ids=repr)
def test_uneven_routings(gpu, rng, layer):
    """One token to the most there can be: on one expert, mostly padding, and all padding."""
    for tokens, choices, experts in ((1, 8, 16), (128, 8, 120), (512, 8, 460)):
        given, values = layer.make_inputs(rng, tokens, choices, experts, 128, 128)
        even = rng.integers(experts, size=(tokens, choices), dtype=np.int32)
        draws = rng.random(even.shape)
        call = gpu.compile(layer.call, given, even)
        with gpu.launching("decode_layer"):
            for ids in (
                even,
                np.where(draws < 0.9, 5, even),
                np.where(draws < 0.9, -1, even),
                ~even,
            ):
                layer.check(call(given, ids), values, ids)


@pytest.mark.parametrize("layer", [*SWAPPED, Layer(None, None, BF16, "swiglu")], ids=repr)
@pytest.mark.cpu_every(0)
def test_a_token_does_not_depend_on_its_batch(platform, rng, layer):
    """Its bits repeat in batches that take the same kernels. Others add in another order."""
    given, _ = layer.make_inputs(rng, 200, 2, 14, 512, 256)
    ids = rng.integers(14, size=(200, 2), dtype=np.int32)

    def first(count, training=False):
        def call(given, ids):
            part = given | {"x": given["x"][:count], "gates": given["gates"][:count]}
            of_x = lambda x: layer.call(part | {"x": x}, ids[:count])  # noqa: E731
            return jax.vjp(of_x, part["x"])[0] if training else of_x(part["x"])

        return platform.run(call, given, ids)

    few = first(60)
    if platform.on_gpu:
        assert_same_bits(first(1), first(12)[:1])
        assert_same_bits(first(13), first(31)[:13])
        assert_same_bits(first(32), few[:32])
    # The swapped GEMM rounds each INT4 weight times its scale to bfloat16.
    bound = 1e-2 if layer.recipe else 8e-3 if layer.stored == "int4" else 3e-3
    for other in (first(200)[:60], first(60, training=True)):
        assert_within(few, other.astype(F32), bound)


def test_idle_experts_and_unrouted_tokens_reach_nothing(backend, rng):
    given, values = FP8.make_inputs(rng, 6, 2, 4, 256, 128)
    ids = np.array([[0, 2], [2, -1], [-1, 4], [0, 0], [2, 0], [2**31 - 1, -(2**31)]], np.int32)
    for name in ("w_in", "w_out"):
        stored = given[name].mT
        data, scale = (array.at[1::2].set(np.nan) for array in (stored.data, stored.scale))
        given[name] = Quantized(data, scale, block=stored.block).mT
    given["x"], given["gates"] = (
        np.where([[0], [0], [1], [0], [0], [1]], np.nan, given[name]).astype(given[name].dtype)
        for name in ("x", "gates")
    )
    FP8.check(run(backend, FP8, given, ids), values, ids)


@pytest.mark.parametrize(
    ("layer", "tokens"),
    [*itertools.product((FP8, MXFP4), (6, 30)), *((layer, 66) for layer in SWAPPED)],
    ids=repr,
)
@pytest.mark.cpu_every(0)
def test_tokens_of_any_size(platform, rng, layer, tokens):
    """The kernels multiply in float16 or E4M3, whose range must not show."""
    layer = layer._replace(activation="relu")
    given, _ = layer.make_inputs(rng, tokens, 1, 4, 256, 128)
    powers = np.exp2([[0], [-80], [-20], [20], [100], [np.nan]] * (tokens // 6))
    given["x"], given["gates"] = (given["x"][:1] * powers).astype(BF16), np.ones((tokens, 1), F32)
    actual = run(platform, layer, given, np.ones((tokens, 1), np.int32)).astype(np.float64)
    assert actual[0].any()
    assert_equal(actual, actual[:1] * powers)


@pytest.mark.parametrize("layer", [FP8, MXFP4._replace(bias=True)], ids=repr)
def test_a_devices_share_of_the_experts(gpu, rng, layer):
    (given, values), ids = layer.make_inputs(rng, 5, 2, 4, 256, 128), routing(rng, 5, 2, 4)
    parallel = Parallel(experts="e", mesh=Mesh([gpu.device], ["e"]))

    def call(given, ids):
        return moe_layer(expert_ids=ids, **given, recipe=layer.recipe, parallel=parallel)

    layer.check(gpu.run(call, given, ids, launches=["decode_layer"]), values, ids)


@pytest.mark.parametrize("layer", [FP8._replace(halves=True, bias=True), MXFP4], ids=repr)
@pytest.mark.cpu_every(2)
def test_sorted_rows(platform, rng, layer):
    sizes = inputs.device_sizes(9, 3, 0, 41, 1, 0, 2, 0, 0, 7)
    spans = oracle.group_rows(sizes, 70, 1, 8)
    given, values = layer.make_inputs(rng, 70, 1, 8, 288, 160)
    del given["gates"], values["gates"]
    given["x"] = inputs.poisoned(given["x"], spans)

    def call(given, sizes):
        return moe_mlp(**given, group_sizes=sizes, group_offset=1, recipe=layer.recipe)

    expected, _ = oracle.mlp(**values, spans=spans, recipe=layer.recipe, frozen=True)
    actual = platform.run(call, given, sizes, launches=["decode_layer"])
    assert_groups_close(actual, expected, spans, 3e-2)


def test_a_batch_with_shared_weights_is_one_call(platform, rng):
    (given, values), ids = FP8.make_inputs(rng, 12, 2, 5, 256, 128), routing(rng, 12, 2, 5)

    def batched(given, ids):
        def member(x, gates, ids):
            return FP8.call(given | {"x": x, "gates": gates}, ids)

        members = (a.reshape(3, 4, -1) for a in (given["x"], given["gates"], ids))
        return jax.vmap(member)(*members).reshape(12, -1)

    with platform.launching("decode_layer", never=STAGED):
        FP8.check(platform.run(batched, given, ids), values, ids)


@pytest.mark.parametrize("layer", [FP8, MXFP4._replace(dtype=F16)], ids=repr)
@pytest.mark.cpu_every(0)
def test_a_batch_of_sorted_rows_is_one_call(platform, rng, layer):
    given, values = layer.make_inputs(rng, 12, 1, 4, 256, 128)
    del given["gates"]
    values["gates"], sizes = np.ones((12, 1)), np.array([[1, 0, 3, 2], [0, 4, 0, 0]], np.int32)
    ids = np.array([0, 2, 2, 2, 3, 3, 1, 1, 1, 1, -1, -1])[:, None]

    def batched(given, sizes):
        def member(x, sizes):
            return moe_mlp(**given | {"x": x}, group_sizes=sizes, recipe=layer.recipe)

        return jax.vmap(member)(given["x"].reshape(2, 6, -1), sizes).reshape(12, -1)

    layer.check(platform.run(batched, given, sizes, launches=["decode_layer"]), values, ids)


@pytest.mark.parametrize("stored", [None, "blockwise", "rowwise", "mxfp4", "nvfp4", "int4"])
def test_no_weight_is_copied(gpu, rng, stored):
    layer = Layer(stored, None, BF16, "swiglu", halves=True)
    given, _ = layer.make_inputs(rng, 2, 2, 8, 512, 512)
    call = functools.partial(layer.call, ids=jnp.zeros((2, 2), jnp.int32))
    assert gpu.temporary_bytes(call, jax.device_put(given)) < 8 * 512 * 512 // 16
