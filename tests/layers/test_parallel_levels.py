"""`Parallel` with an exchange for each axis of the experts, on CPU devices and on one GPU."""

import dataclasses
import itertools
import re

import adapters
import inputs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import training
from harness import to_host
from jax.sharding import PartitionSpec as P
from layouts import MESH, WAYS, compile_step, layer_in, routings, specs_of
from oracle import BF16, F16, F32
from sharded import assert_trees_close, make_mesh, shardings
from training import assert_step_within, expected_layer, split_halves

from jax_sgmm import Parallel, moe_layer, quantize_weights

pytestmark = pytest.mark.filterwarnings("error::jax_sgmm.SlowPathWarning")

TOKENS, CHOICES, EXPERTS = 96, 3, 8
GATHER, SLOTS = "all_gather", "all_to_all"
PAIRS = list(itertools.product((SLOTS, GATHER), repeat=2))
NODES = Parallel(tokens=("a", "b"), experts=("a", "b"))
LAYOUTS = {
    "three levels": Parallel(tokens=("a", "b", "c"), experts=("c", "a", "b")),
    "nodes": NODES,
    "tokens in another order": Parallel(tokens=("c", "b", "a"), experts=("a", "b")),
    "the first axis beside the tokens": Parallel(tokens=("b", "c"), experts=("a", "b", "c")),
    "the last axis beside the tokens": Parallel(tokens=("a", "c"), experts=("a", "b")),
    "and the width": Parallel(tokens=("c", "a", "b"), experts=("a", "b"), width="c"),
    "and fsdp": Parallel(tokens=("a", "b", "c"), experts=("a", "b"), fsdp="c"),
}


def with_levels(parallel, pair, factors=(0.3, 0.6)):
    """The last axis takes the second of `pair` and of `factors`, and the others the first."""
    outer = len(parallel.experts) - 1
    exchange, factors = ((first,) * outer + (last,) for first, last in (pair, factors))
    return dataclasses.replace(parallel, exchange=exchange, capacity_factor=factors)


def check_routings(rng, run, arrays, dy, bound, **options):
    """In the last routing every token goes to one node, but to any of its experts."""
    shape = (TOKENS, CHOICES)
    for ids in (*routings(rng, shape, EXPERTS), rng.integers(0, EXPERTS // 2, shape, np.int32)):
        assert_step_within(run(ids), expected_layer(arrays, dy, ids, **options), bound)


@pytest.mark.cpu_every(14)
@pytest.mark.parametrize("factors", [(0.3, 0.6), (None, 2.0)], ids=["rounds", "one round"])
@pytest.mark.parametrize(("layout", "pair"), list(itertools.product(LAYOUTS, PAIRS)), ids=str)
def test_layouts(cpu, rng, layout, pair, factors):
    arrays, dy, _ = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)
    way, parallel = rng.choice(list(WAYS)), with_levels(LAYOUTS[layout], pair, factors)
    run = compile_step(way, parallel, MESH, split_halves(arrays), dy, recipe=None)
    check_routings(rng, run, arrays, dy, 1e-5)


@pytest.mark.cpu_every(32)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
@pytest.mark.parametrize(
    ("recipe", "dtype", "bound"),
    [
        ("blockwise", BF16, 0.1),
        ("blockwise", F16, 0.1),
        ("mxfp8", F32, 0.1),
        ("rowwise", BF16, 0.1),
        ("tensorwise", BF16, 0.1),
        ("mxfp4", BF16, 0.45),
        ("nvfp4", BF16, 0.35),
        (None, BF16, 1e-2),
    ],
    ids=str,
)
def test_recipes(cpu, rng, recipe, dtype, bound, pair):
    arrays, dy, _ = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 128, 128, dtype)
    run = compile_step("auto", with_levels(NODES, pair), MESH, arrays, dy, recipe=recipe)
    check_routings(rng, run, arrays, dy, bound)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8", "rowwise", "mxfp4"])
def test_rows_are_quantized_as_on_one_device(cpu, rng, recipe, pair):
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 128, 128)
    actual = compile_step("shard_map", with_levels(NODES, pair), MESH, arrays, dy, recipe=recipe)(
        ids
    )
    expected = expected_layer(arrays, dy, ids, recipe=recipe)
    assert_step_within({n: actual[n] for n in ("y", "x")}, expected, training.REQUANTIZED_BOUND)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_the_kernels_of_two_levels_on_one_device(backend, rng, pair):
    arrays, dy, _ = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 256, 128, BF16)
    parallel = with_levels(NODES, pair, (0.2, 0.6))
    run = compile_step("auto", parallel, {"a": 1, "b": 1}, arrays, dy, [backend.device])
    with backend.launching("sort", "product", "combine"):
        check_routings(rng, run, arrays, dy, 0.1)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
@pytest.mark.parametrize("recipe", ["blockwise", "rowwise"])
def test_w_quantized(cpu, rng, recipe, pair):
    def prepared(w_in, w_out, **rest):
        pairs = quantize_weights(w_in, recipe), quantize_weights(w_out, recipe)
        return moe_layer(w_in=w_in, w_out=w_out, w_quantized=pairs, **rest)

    arrays, dy, _ = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 256, 128)
    parallel = with_levels(LAYOUTS["and fsdp"], pair)
    run = compile_step("auto", parallel, MESH, arrays, dy, layer=prepared, recipe=recipe)
    check_routings(rng, run, arrays, dy, 0.1)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
@pytest.mark.parametrize(("recipe", "bound"), [(None, 1e-5), ("blockwise", 0.12)])
def test_adapters(cpu, rng, recipe, bound, pair):
    arrays, dy, _ = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 128, 128)
    arrays, layer = adapters.with_factors(rng, arrays, 4), adapters.adapted(moe_layer)
    parallel = with_levels(NODES, pair)
    run = compile_step("shard_map", parallel, MESH, arrays, dy, layer=layer, recipe=recipe)
    check_routings(rng, run, arrays, dy, bound)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_a_function_as_activation(cpu, rng, pair):
    def swiglu(rows):
        gate, up = jnp.split(rows, 2, axis=1)
        return jax.nn.silu(gate) * up

    arrays, dy, _ = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)
    parallel = with_levels(NODES, pair)
    run = compile_step("auto", parallel, MESH, arrays, dy, recipe=None, activation=swiglu)
    check_routings(rng, run, arrays, dy, 1e-5)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_a_token_without_experts_reaches_nothing(cpu, rng, pair):
    """Empty slots carry a copy of each device's first token."""
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)
    ids[::6] = -1
    expected = expected_layer(arrays, dy, ids)
    arrays["x"][::6] = arrays["gates"][::6] = dy[::6] = np.nan
    actual = compile_step("auto", with_levels(NODES, pair), MESH, arrays, dy)(ids)
    assert_step_within(actual, expected, 0.1)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_a_batch_whose_members_need_different_rounds(cpu, rng, pair):
    arrays, dy, _ = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)
    batch = np.stack(routings(rng, (TOKENS, CHOICES), EXPERTS))
    step = training.layer_step(recipe=None, parallel=with_levels(NODES, pair))
    with jax.set_mesh(make_mesh("auto", **MESH)):
        actual = to_host(jax.jit(jax.vmap(step, (None, None, 0)))(arrays, dy, batch))
    for member, ids in enumerate(batch):
        results = {name: array[member] for name, array in actual.items()}
        assert_step_within(results, expected_layer(arrays, dy, ids), 1e-5)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_flax_module_with_a_shared_expert(cpu, rng, kind):
    nnx = pytest.importorskip("flax.nnx")
    from jax_sgmm.nnx import MoE

    def step(parallel):
        def loss(module, x):
            return (module(x)[0] ** 2).sum()

        options = {"shared_width": 8, "use_bias": True, "recipe": None, "parallel": parallel}
        module = MoE(16, 8, EXPERTS, CHOICES, **options, rngs=nnx.Rngs(0))
        tokens = x if parallel is None else jax.device_put(x, P(parallel.tokens))
        return nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1)))(module, tokens)

    x = inputs.normal(rng, (TOKENS, 16))
    expected = step(None)
    with jax.set_mesh(make_mesh(kind, **MESH)):
        assert_trees_close(step(with_levels(NODES, (SLOTS, SLOTS))), expected)


@pytest.mark.parametrize(("first", "factor", "rows"), [(GATHER, 2.0, 2048), (SLOTS, 0.25, 1024)])
def test_a_token_crosses_between_nodes_once_as_fp8(cpu, first, factor, rows):
    """Each device has 1024 tokens, with four choices among the experts of two nodes."""
    parallel = with_levels(NODES, (first, SLOTS), (factor, None))
    mesh, specs = make_mesh("explicit", a=2, b=4), specs_of(parallel)
    shapes = {"x": (8192, 128), "gates": (8192, 4), "w_in": (8, 128, 8), "w_out": (8, 4, 128)}
    arrays = {
        name: jax.ShapeDtypeStruct(shape, BF16, sharding=shardings(mesh, specs[name]))
        for name, shape in shapes.items()
    }
    with jax.set_mesh(mesh):
        layer = jax.jit(layer_in("shard_map", parallel))
        jaxpr = str(layer.trace(arrays, arrays["gates"].update(dtype=np.int32)).jaxpr)
    moves = re.findall(r":(\w+)\[(\d+),128\]\S* = all_\w+\[[^]]*axis_name=\('a',\)", jaxpr)
    assert set(moves) == {("u8", str(rows)), ("bf16", str(rows))}


def test_types_must_split_the_experts_over_an_axis_for_each_entry(cpu, rng):
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 8, 8)
    mesh, parallel = make_mesh("explicit", a=2), Parallel(exchange=(GATHER, SLOTS))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"2 entries.*\('a',\)"):
        jax.eval_shape(
            training.layer_step(parallel=parallel), *jax.device_put((arrays, dy, ids), P("a"))
        )
