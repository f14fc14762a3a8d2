"""What a layer sends and holds on a mesh, read from its program, and when it warns of that."""

import math
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import training
from jax.sharding import PartitionSpec as P
from layouts import WAYS, layer_in, specs_of
from oracle import BF16, F32
from sharded import assert_trees_close, collectives, make_mesh, run_sharded, shardings

from jax_sgmm import Parallel, SlowPathWarning, moe_layer, quantize_weights

pytestmark = [
    pytest.mark.usefixtures("cpu"),
    pytest.mark.filterwarnings("error::jax_sgmm.SlowPathWarning"),
]

EXPERTS, HIDDEN, WIDTH = 8, 1024, 128
EXPERT_PARALLEL, FSDP = Parallel(tokens="a", experts="a"), Parallel(tokens="a", fsdp="a")
_MOVE = re.compile(r"stablehlo\.(all_gather|all_to_all)\".*-> tensor<([\dx]+)x(\w+)>")


def lower(way, parallel, tokens, choices=2, train=True, **options):
    """A step on eight devices, for arrays that are never made."""
    mesh, specs = make_mesh(WAYS[way], a=8), specs_of(parallel)

    def array(name, dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=shardings(mesh, specs[name]))

    arrays = {
        "x": array("x", BF16, tokens, HIDDEN),
        "gates": array("x", F32, tokens, choices),
        "w_in": (array("w_in", BF16, EXPERTS, HIDDEN, WIDTH),) * 2,
        "w_out": array("w_out", BF16, EXPERTS, WIDTH, HIDDEN),
    }
    layer, ids = layer_in(way, parallel, **options), array("x", jnp.int32, tokens, choices)
    step = training.with_gradients(lambda ids, **arrays: layer(arrays, ids))
    with jax.set_mesh(mesh):
        return (
            jax.jit(step).lower(arrays, arrays["x"], ids)
            if train
            else jax.jit(layer).lower(arrays, ids)
        )


def large_moves(lowered):
    """The kind and element type of each collective that brings more than scales and choices."""
    found = _MOVE.findall(lowered.as_text())
    sizes = [math.prod(map(int, shape.split("x"))) for _, shape, _ in found]
    return sorted((m[0], m[2]) for m, n in zip(found, sizes, strict=True) if n > max(sizes) // 16)


@pytest.mark.parametrize("exchange", ["all_gather", "all_to_all"])
@pytest.mark.parametrize(
    ("recipe", "wire"), [("blockwise", "ui8"), ("mxfp8", "ui8"), ("rowwise", "bf16")]
)
def test_tokens_and_dy_travel_as_fp8_and_results_as_they_are(recipe, wire, exchange):
    parallel = Parallel(tokens="a", experts="a", exchange=exchange, capacity_factor=None)
    expected = [(exchange, wire)] * 2 + [("all_to_all", "bf16")] * 2
    assert large_moves(lower("shard_map", parallel, 256, recipe=recipe)) == sorted(expected)


@pytest.mark.parametrize(("choices", "gathers"), [(2, False), (8, True)])
def test_the_default_exchange_is_the_one_that_sends_less(choices, gathers):
    moves = large_moves(lower("auto", EXPERT_PARALLEL, 8192, choices, train=False))
    assert (("all_gather", "ui8") in moves) == gathers


@pytest.mark.parametrize("prepared", [False, True])
def test_fsdp_gathers_each_weight_once_as_fp8(prepared):
    def layer(w_in, w_out, **rest):
        pairs = tuple(map(quantize_weights, w_in)), quantize_weights(w_out)
        return moe_layer(w_in=w_in, w_out=w_out, w_quantized=pairs if prepared else None, **rest)

    text = lower("shard_map", FSDP, 256, layer=layer).compile().as_text()
    whole = re.findall(rf"= (\w+)\[{EXPERTS},\d{{3,}},\d{{3,}}\]\S* ([a-z]+-[a-z]+)\(", text)
    moves = [move for move in whole if move[1] in ("all-gather", "all-reduce", "reduce-scatter")]
    assert sorted(moves) == [("f32", "reduce-scatter")] * 3 + [("u8", "all-gather")] * 3


def test_memory_follows_the_capacity():
    def temporaries(factor):
        parallel = Parallel(tokens="a", experts="a", exchange="all_gather", capacity_factor=factor)
        compiled = lower("shard_map", parallel, 16384, 8, train=False, recipe=None).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(1) < temporaries(None) / 2


def without_parallel(expert_ids, parallel, **rest):
    return moe_layer(expert_ids=expert_ids, **rest, recipe=None)


def test_on_auto_axes_many_tokens_stay_and_the_weights_come():
    found = collectives(lower("auto", FSDP, 8192, layer=without_parallel).compile())
    assert found
    assert all(len(shape) == 3 for _, shape in found)


def test_on_auto_axes_a_decode_step_gathers_no_weights():
    lowered = lower("auto", EXPERT_PARALLEL, 16, train=False, layer=without_parallel)
    assert all(math.prod(shape) < HIDDEN * WIDTH for _, shape in collectives(lowered.compile()))


def test_a_training_step_that_moves_all_rows_warns():
    with pytest.warns(SlowPathWarning, match="parallel="):
        lower("auto", EXPERT_PARALLEL, 16, layer=without_parallel)


def test_a_mesh_that_tracing_cannot_see_warns(rng):
    arrays, dy, ids = training.layer_inputs(rng, 16, 2, EXPERTS, 8, 8)
    step, rows = training.layer_step(recipe=None), shardings(make_mesh("auto", a=2), P("a"))
    jax.jit(step).lower(arrays, dy, ids)
    with pytest.warns(SlowPathWarning, match="set_mesh"):
        jax.jit(step, in_shardings=rows).lower(arrays, dy, ids)


@pytest.mark.parametrize("tokens", [8, 512], ids=["GEMM by GEMM", "on shards"])
def test_shardings_that_disagree(rng, tokens):
    arrays, dy, ids = training.layer_inputs(rng, tokens, 2, EXPERTS, 16, 8, bias=False)
    specs = {"x": P("a", "b"), "gates": P("c", "a"), "w_in": P("b"), "w_out": P(None, "c")}
    step, mesh = training.layer_step(recipe=None), make_mesh("auto", a=2, b=2, c=2)
    with warnings.catch_warnings(action="ignore", category=SlowPathWarning):
        actual, _ = run_sharded(step, mesh, (specs, P(), P("b", "c")), (arrays, dy, ids))
    training.assert_step_within(
        jax.device_get(actual), training.expected_layer(arrays, dy, ids), 1e-5
    )


@pytest.mark.parametrize(("hidden", "width"), [(8, 0), (0, 8)])
def test_empty_weights(rng, hidden, width):
    arrays, dy, ids = training.layer_inputs(rng, 16, 2, EXPERTS, 8, 8, gated=False)
    arrays["w_in"], arrays["w_out"] = (
        np.ones((8, hidden, width), F32),
        np.ones((8, width, hidden), F32),
    )
    arrays |= {name: arrays[name][:, :hidden] for name in ("x", "b_out")}
    args = arrays | {"b_in": arrays["b_in"][:, :width]}, dy[:, :hidden], ids
    step = training.layer_step(recipe=None, activation="relu")
    with warnings.catch_warnings(action="ignore", category=SlowPathWarning):
        actual, _ = run_sharded(step, make_mesh("auto", a=2, b=4), P(), args)
    training.assert_step_within(
        jax.device_get(actual), training.expected_layer(*args, activation="relu"), 1e-5
    )


def test_microbatches_share_one_reduction(rng):
    arrays, dy, ids = training.layer_inputs(rng, 16, 2, EXPERTS, 8, 16, bias=False)
    mesh, rows = make_mesh("explicit", data=2, expert=2), P(("data", "expert"))
    tagged = P("expert", None, None, reduced={"data"})
    specs = {"x": rows, "gates": rows, "w_in": tagged, "w_out": tagged}, rows, rows
    parallel = Parallel(tokens=("data", "expert"), experts="expert", capacity_factor=0.9)
    step = training.layer_step(recipe=None, parallel=parallel)
    results, found = run_sharded(step, mesh, specs, (arrays, dy, ids))
    assert all(len(shape) < 3 or kind == "all-to-all" for kind, shape in found)
    assert results["w_in"].sharding.spec.unreduced == {"data"}
    with jax.set_mesh(mesh):
        total = jax.jit(lambda dw: jax.sharding.reshard(dw + dw, P()))(results["w_in"])
    assert_trees_close(total, 2 * training.expected_layer(arrays, dy, ids)["w_in"].astype(F32))


@pytest.mark.parametrize("way", ["auto", "typed"])
def test_w_quantized_whose_blocks_the_width_would_cut(rng, way):
    def prepared(w_in, w_out, **rest):
        pairs = tuple(map(quantize_weights, w_in)), quantize_weights(w_out)
        return moe_layer(w_in=w_in, w_out=w_out, w_quantized=pairs, **rest)

    arrays, _, ids = training.layer_inputs(rng, 8, 2, 2, 16, 128, bias=False)
    arrays, parallel, mesh = (
        training.split_halves(arrays),
        Parallel(width="a"),
        make_mesh(WAYS[way], a=2),
    )
    specs = {name: specs_of(parallel)[name] for name in arrays}, P()
    both = (layer_in(way, parallel, layer=layer) for layer in (prepared, moe_layer))
    assert_trees_close(*(run_sharded(f, mesh, specs, (arrays, ids))[0] for f in both), 0)


def test_the_advice_for_a_function_with_a_split_width_works():
    def step(parallel):
        def layer(**arrays):
            return moe_layer(**arrays | {"parallel": parallel, "activation": jax.nn.glu})

        return lower("typed", Parallel(width="a"), 64, layer=layer)

    with pytest.warns(SlowPathWarning, match="Name no width"):
        step(None)
    step(Parallel(tokens="a"))
