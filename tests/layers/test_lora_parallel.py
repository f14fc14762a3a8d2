"""`LoRA` as a weight of the layers, on eight CPU devices."""

import dataclasses
import itertools

import adapters
import inputs
import jax
import oracle
import pytest
import training
from adapters import adapted, with_factors
from harness import to_host
from jax.sharding import PartitionSpec as P
from layouts import LAYOUTS, MESH, WAYS, compile_step, routings, specs_of
from oracle import BF16, F16
from sharded import make_mesh, run_sharded, shardings
from training import assert_step_within, expected_layer

from jax_sgmm import Parallel, moe_layer, moe_mlp

TOKENS, CHOICES, EXPERTS, RANK = 48, 3, 8, 6


def layer_inputs(rng, hidden=24, inner=16, **options):
    arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, hidden, inner, **options)
    return adapters.with_separate_halves(with_factors(rng, arrays, RANK), RANK // 2), dy, ids


def as_halves(named):
    return adapters.split_halves(named, RANK // 2)


@pytest.mark.cpu_every(33)
@pytest.mark.parametrize(("layout", "way"), list(itertools.product(LAYOUTS, WAYS))[::-1])
@pytest.mark.filterwarnings("ignore::jax_sgmm.SlowPathWarning")
def test_layouts(cpu, rng, layout, way):
    """The exchange and the capacity are drawn. A factor of 0.4 needs further rounds."""
    arrays, dy, ids = layer_inputs(rng)
    exchange, factor = rng.choice(["all_gather", "all_to_all"]), (0.4, None)[rng.integers(2)]
    parallel = dataclasses.replace(LAYOUTS[layout], exchange=str(exchange), capacity_factor=factor)
    arranged = as_halves if "shard_map" in way or way == "typed" else dict
    layer = adapted(moe_layer)
    run = compile_step(way, parallel, MESH, arranged(arrays), dy, layer=layer, recipe=None)
    for routing in routings(rng, ids.shape, EXPERTS):
        expected = training.join_halves(arranged(expected_layer(arrays, dy, routing)))
        assert_step_within(run(routing), expected, 1e-5)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("layout", ["experts", "sequence and width", "all four"])
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [("blockwise", BF16), ("blockwise", F16), ("mxfp8", BF16), ("rowwise", BF16), ("nvfp4", BF16)],
    ids=str,
)
def test_recipes(cpu, rng, recipe, dtype, layout):
    arrays, dy, ids = layer_inputs(rng, 256, 256, dtype=dtype)
    arrays |= {name: array.astype(dtype) for name, array in arrays.items() if "lora" in name}
    way, layer = rng.choice(list(WAYS)), adapted(moe_layer)
    run = compile_step(
        way, LAYOUTS[layout], MESH, as_halves(arrays), dy, layer=layer, recipe=recipe
    )
    actual = run(ids)
    expected = training.join_halves(as_halves(expected_layer(arrays, dy, ids, recipe=recipe)))
    del actual["gates"]  # which the oracle takes from results that are rounded otherwise
    assert_step_within(actual, expected, 0.15 if recipe == "nvfp4" else 7e-2)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("layout", ["all four", "experts", "width", "fsdp"])
@pytest.mark.parametrize("layer", [moe_mlp, moe_layer], ids=lambda layer: layer.__name__)
@pytest.mark.filterwarnings("ignore::jax_sgmm.SlowPathWarning")
def test_quantized_and_transposed_bases_without_parallel(cpu, rng, layer, layout, kind):
    """Some of these run whole on each shard, and the others GEMM by GEMM."""
    arrays, dy, ids = layer_inputs(rng, 128, 128)
    specs, bases = specs_of(LAYOUTS[layout]), {}
    for name in ("w_in", "w_out"):
        base, arrays[name] = inputs.stored_weights(rng, *arrays[name].shape, "mxfp8")
        g, k, n = specs[name]
        bases[name], specs[name] = base.mT, P(g, n, k)
    options = {"recipe": "mxfp8", "frozen": True}
    if layer is moe_layer:
        routing, expected = {"expert_ids": ids}, expected_layer(arrays, dy, ids, **options)
    else:
        del arrays["gates"]
        routing = {"group_sizes": inputs.random_sizes(rng, EXPERTS, TOKENS - 3)}
        spans = oracle.group_rows(routing["group_sizes"], TOKENS)
        expected = training.expected_from(oracle.mlp(spans=spans, **arrays, **options), dy)
    specs |= {"expert_ids": specs["x"], "group_sizes": P()}
    trained, frozen = {n: a for n, a in arrays.items() if n not in bases}, bases | routing

    def run(frozen, **trained):
        y = adapted(layer)(**frozen, **trained, recipe="mxfp8", transposed=True)
        return jax.sharding.reshard(y, specs["x"]) if kind == "explicit" else y

    of_trained, of_frozen = ({name: specs[name] for name in named} for named in (trained, frozen))
    actual, _ = run_sharded(
        training.with_gradients(run),
        make_mesh(kind, **MESH),
        (of_trained, specs["x"], of_frozen),
        (trained, dy, frozen),
    )
    actual.pop("gates", None)
    assert_step_within(to_host(actual), expected, training.REQUANTIZED_BOUND)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("width", [None, "b"], ids=["whole on each shard", "GEMM by GEMM"])
def test_reduced_factors_get_unreduced_gradients(cpu, rng, width):
    arrays, dy, _ = layer_inputs(rng, bias=False)
    del arrays["gates"]
    sizes, mesh = inputs.random_sizes(rng, EXPERTS, TOKENS), make_mesh("explicit", a=2, b=2)
    specs = specs_of(Parallel(tokens="a", width=width or ()))
    specs |= {name: P(*spec, reduced={"a"}) for name, spec in specs.items() if "lora" in name}

    def step(arrays, dy):
        layer = training.with_gradients(
            adapted(lambda **a: moe_mlp(**a, group_sizes=sizes, recipe=None))
        )
        results = layer(arrays, dy)
        assert jax.typeof(results["lora_a_in"]).sharding.spec.unreduced == {"a"}
        return jax.sharding.reshard(results, shardings(mesh, P()))

    actual, _ = run_sharded(step, mesh, ({n: specs[n] for n in arrays}, P("a")), (arrays, dy))
    spans = oracle.group_rows(sizes, TOKENS)
    assert_step_within(
        to_host(actual), training.expected_from(oracle.mlp(spans=spans, **arrays), dy), 1e-5
    )


def test_a_factor_that_is_not_split_like_its_base_is_refused(cpu, rng):
    arrays, _, ids = layer_inputs(rng)
    specs = {name: P() if name == "lora_a_out" else P("a") for name in arrays}
    layer = jax.shard_map(
        lambda arrays, ids: adapted(moe_layer)(expert_ids=ids, **arrays, axis_name="a"),
        mesh=make_mesh("auto", a=2),
        in_specs=(specs, P("a")),
        out_specs=P("a"),
    )
    with pytest.raises(ValueError, match=r"w_out\.a must have shape \(4, 16, r\)"):
        jax.eval_shape(layer, arrays, ids)
