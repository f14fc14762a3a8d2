"""The values of `moe_layer` with `Parallel`, on eight CPU devices and on one of each backend."""

import contextlib
import dataclasses
import itertools
import warnings

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import training
from checks import assert_equal, assert_within
from harness import to_host
from jax.sharding import PartitionSpec as P
from layouts import LAYOUTS, MESH, WAYS, compile_step, layer_in, routings, specs_of
from oracle import BF16, F16, F32
from sharded import assert_trees_close, make_mesh, shardings
from training import assert_step_within, expected_layer, layer_step, split_halves

from jax_sgmm import Parallel, SlowPathWarning, moe_layer, quantize_weights

pytestmark = pytest.mark.filterwarnings("error::jax_sgmm.SlowPathWarning")

TOKENS, CHOICES, EXPERTS = 48, 3, 8
EXCHANGES = ("all_gather", "all_to_all")


def check_routings(rng, run, arrays, dy, ids, bound, **options):
    for routing in routings(rng, ids.shape, EXPERTS):
        assert_step_within(run(routing), expected_layer(arrays, dy, routing, **options), bound)


def on_one_device(arrays, dy, ids, **options):
    step = jax.jit(layer_step(**options), compiler_options={"xla_backend_optimization_level": 0})
    return training.join_halves(to_host(step(arrays, dy, ids)))


@pytest.mark.cpu_every(13)
@pytest.mark.parametrize(("layout", "way"), list(itertools.product(LAYOUTS, WAYS)))
def test_layouts(cpu, rng, layout, way):
    """The exchange and the capacity are drawn. A factor of 0.4 needs further rounds."""
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)
    exchange, factor = EXCHANGES[rng.integers(2)], (0.4, 0.4, None)[rng.integers(3)]
    parallel = dataclasses.replace(LAYOUTS[layout], exchange=exchange, capacity_factor=factor)
    given = split_halves(arrays) if "shard_map" in way or way == "typed" else arrays
    if (layout, way) == ("fsdp beside the tokens", "typed"):  # too few rows to gather weights for
        warnings.simplefilter("ignore", SlowPathWarning)
    run = compile_step(way, parallel, MESH, given, dy, recipe=None)
    check_routings(rng, run, arrays, dy, ids, 1e-5)


@pytest.mark.cpu_every(10)
@pytest.mark.parametrize("layout", ["experts", "sequence and width", "all four"])
@pytest.mark.parametrize(
    "recipe", ["blockwise", "mxfp8", "rowwise", "tensorwise", "mxfp4", "nvfp4"]
)
def test_recipes_keep_their_scales(cpu, rng, recipe, layout):
    """Shards hold whole blocks, so only wgrad's blocks of rows differ from one device's."""
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 256, 256)
    arrays = split_halves(arrays | {"x": inputs.varied(rng, dy.shape)})
    parallel = dataclasses.replace(LAYOUTS[layout], exchange=EXCHANGES[rng.integers(2)])
    actual = compile_step(rng.choice(list(WAYS)), parallel, MESH, arrays, dy, recipe=recipe)(ids)
    expected = on_one_device(arrays, dy, ids, recipe=recipe)
    for name, value in expected.items():
        bound = 0.25 if name.startswith("w_") and "fp4" in recipe else 5e-3
        assert_within(actual[name], value.astype(np.float64), bound, name)


@pytest.mark.cpu_every(14)
@pytest.mark.parametrize("factor", [0.3, 2.0])
@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize(
    ("recipe", "dtype", "hidden"),
    [("blockwise", BF16, 256), ("blockwise", F16, 72), ("mxfp8", F32, 136), (None, BF16, 256)],
    ids=str,
)
def test_exchanges_and_rounds_on_one_device(backend, rng, recipe, dtype, hidden, exchange, factor):
    arrays, dy, ids = training.layer_inputs(rng, 300, CHOICES, EXPERTS, hidden, 128, dtype)
    parallel = Parallel(tokens="a", experts="a", exchange=exchange, capacity_factor=factor)
    run = compile_step("auto", parallel, {"a": 1}, arrays, dy, [backend.device], recipe=recipe)
    with backend.launching("sort", "quantize_gathered", "product", "combine"):
        check_routings(rng, run, arrays, dy, ids, 8e-2 if recipe else 1e-2)


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize("exchange", [None, *EXCHANGES])
def test_the_default_capacity_loses_no_token(cpu, rng, exchange):
    arrays, dy, ids = training.layer_inputs(rng, 2400, 2, EXPERTS, 8, 8)
    parallel = Parallel(tokens="a", experts="a", exchange=exchange)
    run = compile_step("shard_map", parallel, {"a": 8}, arrays, dy, recipe=None)
    check_routings(rng, run, arrays, dy, ids, 1e-5)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_a_token_without_experts_reaches_nothing(cpu, rng, exchange):
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)
    ids[::6] = -1
    expected = expected_layer(arrays, dy, ids)
    arrays["x"][::6] = arrays["gates"][::6] = dy[::6] = np.nan
    parallel = dataclasses.replace(LAYOUTS["experts"], exchange=exchange, capacity_factor=0.6)
    actual = compile_step("auto", parallel, MESH, arrays, dy)(ids)
    assert_step_within(actual, expected, 0.1)
    assert_equal(actual["y"][::6], 0)


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize("way", ["typed", "auto", "shard_map"])
def test_a_spec_for_the_leading_dimensions(cpu, rng, way):
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)
    expected = expected_layer(arrays, dy, ids)

    def shaped(array):
        return array.reshape(2, 3, 8, -1)

    arrays |= {name: shaped(arrays[name]) for name in ("x", "gates")}
    expected |= {name: shaped(expected[name]) for name in ("x", "gates", "y")}
    parallel = Parallel(tokens=P("a", None, ("b", "c")), experts="b")
    run = compile_step(way, parallel, MESH, arrays, shaped(dy), recipe=None)
    assert_step_within(run(shaped(ids)), expected, 1e-5)


@pytest.mark.cpu_every(13)
@pytest.mark.parametrize("way", ["auto", "shard_map", "typed"])
@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8", "rowwise", "tensorwise", "nvfp4"])
def test_w_quantized(cpu, rng, recipe, way):
    """Inside `shard_map` each shard is quantized alone, here to scales that are far apart."""

    def prepared(w_in, w_out, **rest):
        pairs = tuple(quantize_weights(w, recipe) for w in w_in), quantize_weights(w_out, recipe)
        return moe_layer(w_in=w_in, w_out=w_out, w_quantized=pairs, **rest)

    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 256, 256, bias=False)
    arrays["w_in"][:, :128] /= 3
    arrays["w_out"][:, :, 128:] /= 3
    given = split_halves(arrays)
    run = compile_step(way, LAYOUTS["all four"], MESH, given, dy, layer=prepared, recipe=recipe)
    assert_step_within(run(ids), expected_layer(arrays, dy, ids), 0.3 if "fp4" in recipe else 0.12)


@pytest.mark.cpu_every(5)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", "blockwise", "rowwise"])
def test_frozen_weights(cpu, rng, recipe, kind):
    (w_in, dense_in), (w_out, dense_out) = (
        inputs.stored_weights(rng, EXPERTS, 256, n, recipe) for n in (512, 256)
    )
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 256, 256, bias=False)
    expected = expected_layer(arrays | {"w_in": dense_in, "w_out": dense_out}, dy, ids)

    def layer(ids, w_in, w_out, x, gates):
        return moe_layer(x, ids, gates, w_in, w_out, recipe=None, parallel=LAYOUTS["all four"])

    trained = {name: arrays[name] for name in ("x", "gates")}
    with jax.set_mesh(make_mesh(kind, **MESH)):
        actual = jax.jit(training.with_gradients(layer))(trained, dy, ids, w_in, w_out)
    assert_step_within(to_host(actual), expected, 1e-3)


@pytest.mark.cpu_every(5)
@pytest.mark.parametrize("way", ["auto", "shard_map", "typed"])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_a_function_as_activation(cpu, rng, exchange, way):
    def swiglu(rows):
        gate, up = jnp.split(rows, 2, axis=1)
        return jax.nn.silu(gate) * up

    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)
    parallel = Parallel(
        tokens=("a", "b"), experts=("b", "c"), fsdp="a", exchange=exchange, capacity_factor=0.7
    )
    run = compile_step(way, parallel, MESH, arrays, dy, recipe=None, activation=swiglu)
    check_routings(rng, run, arrays, dy, ids, 1e-5)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_what_a_function_closes_over_gets_its_gradient(cpu, rng, kind):
    arrays, _, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16, gated=False)

    def loss(slopes, arrays, parallel):
        options = {"activation": lambda rows: jnp.tanh(rows * slopes), "parallel": parallel}
        return moe_layer(expert_ids=ids, **arrays, recipe=None, **options).sum()

    args, step = (inputs.normal(rng, (16,)), arrays), jax.jit(jax.grad(loss), static_argnums=2)
    expected, mesh = step(*args, None), make_mesh(kind, **MESH)
    warns = pytest.warns(SlowPathWarning, match="closes over")
    with jax.set_mesh(mesh), warns if kind == "explicit" else contextlib.nullcontext():
        actual = step(*jax.device_put(args, P()), Parallel(tokens=("a", "b"), experts="b"))
    assert_trees_close(actual, expected)


def hessian_vector_product(layer):
    def slope(arrays, ids):
        gradients = jax.grad(lambda arrays: (layer(arrays, ids) ** 2).sum())(arrays)
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(gradients))

    return jax.grad(slope)


def gradient_of_checkpoint(layer):
    return jax.grad(lambda arrays, ids: (jax.checkpoint(layer)(arrays, ids) ** 2).sum())


def gradient_of_scan(layer):
    def loss(arrays, ids):
        def step(x, shift):
            return x + layer(arrays | {"x": x}, ids + shift), None

        return (jax.lax.scan(step, arrays["x"], jnp.arange(2))[0] ** 2).sum()

    return jax.grad(loss)


def gradient_of_vmap(layer):
    def loss(arrays, ids):
        def member(shift):
            return layer(arrays | {"x": arrays["x"] + shift.astype(F32)}, ids * shift)

        return (jax.vmap(member)(jnp.arange(3)) ** 2).sum()

    return jax.grad(loss)


def vmap_of_gradient(layer):
    gradient = jax.grad(lambda arrays, ids: (layer(arrays, ids) ** 2).sum())
    return lambda arrays, ids: jax.vmap(lambda shift: gradient(arrays, ids * shift))(jnp.arange(2))


@pytest.mark.cpu_every(8)
@pytest.mark.parametrize("way", ["auto", "typed", "shard_map"])
@pytest.mark.parametrize(
    "transform",
    [
        gradient_of_scan,
        gradient_of_vmap,
        gradient_of_checkpoint,
        vmap_of_gradient,
        hessian_vector_product,
    ],
)
def test_transformations_through_rounds(cpu, rng, transform, way):
    arrays, _, ids = training.layer_inputs(rng, 16, 2, EXPERTS, 8, 8, bias=False)
    arrays, exchange = split_halves(arrays), EXCHANGES[rng.integers(2)]
    parallel = dataclasses.replace(LAYOUTS["all four"], exchange=exchange, capacity_factor=0.9)
    quick = {"compiler_options": {"xla_backend_optimization_level": 0}}
    expected = jax.jit(transform(layer_in("typed", Parallel(), recipe=None)), **quick)(arrays, ids)
    mesh, specs = make_mesh(WAYS[way], **MESH), specs_of(parallel)
    specs = {name: specs[name] for name in arrays}, specs["x"]
    with jax.set_mesh(mesh):
        placed = jax.device_put((arrays, ids), shardings(mesh, specs))
        actual = jax.jit(transform(layer_in(way, parallel, recipe=None)), **quick)(*placed)
    assert_trees_close(actual, expected, 1e-4)


@pytest.mark.cpu_every(2)
@pytest.mark.parametrize(
    ("kind", "w_spec", "options"),
    [
        ("explicit", P("a"), {}),
        ("explicit", None, {}),
        ("auto", P("b"), {"spmd_axis_name": "a"}),
        ("explicit", P("b"), {}),
    ],
)
def test_a_batch_that_is_split_too(cpu, rng, kind, w_spec, options):
    """With `None` the weights are not placed on the mesh."""
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16, bias=False)
    expected, mesh = expected_layer(arrays, dy, ids), make_mesh(kind, a=4, b=2)
    parallel = Parallel(tokens="b", experts="b") if w_spec == P("b") else None

    def layer(ids, x, gates, **weights):
        def member(*tokens):
            return moe_layer(*tokens, **weights, recipe=None, parallel=parallel)

        return jax.vmap(member, **options)(x, ids, gates)

    def batched(array):
        return jax.device_put(array.reshape(4, TOKENS // 4, -1), shardings(mesh, P("a")))

    placed = {name: batched(arrays[name]) for name in ("x", "gates")}
    for name in ("w_in", "w_out") if w_spec else ():
        placed[name] = jax.device_put(arrays[name], shardings(mesh, w_spec))
    with jax.set_mesh(mesh):
        actual = jax.jit(training.with_gradients(layer))(arrays | placed, batched(dy), batched(ids))
    actual = {name: a.reshape(expected[name].shape) for name, a in to_host(actual).items()}
    assert_step_within(actual, expected, 1e-5)


def test_axis_name_of_a_vmap(cpu, rng):
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)

    def layer(ids, **arrays):
        shards = jax.tree.map(lambda a: a.reshape(4, -1, *a.shape[1:]), (ids, arrays))
        run = jax.vmap(
            lambda ids, arrays: moe_layer(expert_ids=ids, **arrays, recipe=None, axis_name="e"),
            axis_name="e",
        )
        return run(*shards).reshape(dy.shape)

    actual = cpu.run(training.with_gradients(layer), arrays, dy, ids)
    assert_step_within(actual, expected_layer(arrays, dy, ids), 1e-5)


def test_a_mesh_in_parallel_serves_in_shardings_and_eager_calls(cpu, rng):
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, 24, 16)
    mesh, expected = make_mesh("auto", a=4), expected_layer(arrays, dy, ids)
    options = {"recipe": None, "parallel": Parallel(tokens="a", experts="a", mesh=mesh)}
    step = jax.jit(layer_step(**options), in_shardings=shardings(mesh, P("a")))
    assert_step_within(to_host(step(arrays, dy, ids)), expected, 1e-5)
    assert_within(np.asarray(moe_layer(expert_ids=ids, **arrays, **options)), expected["y"], 1e-5)
