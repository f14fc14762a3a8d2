"""Long runs, CUDA graphs and threads. `--stress` gives the long forms."""

import concurrent.futures

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import serving
import training
import tuning
from harness import activated, assert_same_bits, to_host
from inputs import device_sizes
from oracle import BF16

from jax_sgmm import moe_mlp
from jax_sgmm._src.backends import cuda

ROWS, HIDDEN, INNER = 320, 128, 64
ROUTINGS = 16
GRAPHS = {"xla_gpu_graph_min_graph_size": 1}  # XLA would not bother with a short program

mlp_step = training.with_gradients(lambda sizes, **arrays: moe_mlp(group_sizes=sizes, **arrays))


def make_inputs(rng, groups=4):
    x, dy = (inputs.normal(rng, (ROWS, HIDDEN), BF16) for _ in range(2))
    arrays = {"x": x, **training.mlp_weights(rng, groups, HIDDEN, INNER, BF16)}
    routings = [inputs.random_sizes(rng, groups, rng.integers(ROWS + 1)) for _ in range(ROUTINGS)]
    return arrays, dy, routings


def memory_in_use(device):
    return (device.memory_stats() or {}).get("bytes_in_use", 0), len(jax.live_arrays())


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("groups", [4, 10], ids=["training", "decoding"])
def test_a_long_run_repeats_its_bits_in_flat_memory(backend, rng, stress, groups):
    arrays, dy, routings = make_inputs(rng, groups)
    spans = oracle.group_rows(routings[0], ROWS)
    reference = oracle.mlp(spans=spans, **arrays)
    expected = training.expected_from(reference, dy)
    assert_repeats(backend, rng, stress, mlp_step, (arrays, dy, routings), expected)


@pytest.mark.cpu_every(0)
@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_a_long_run_of_a_whole_layer(backend, rng, stress, recipe):
    arrays, dy, ids = training.layer_inputs(rng, 160, 2, 3, HIDDEN, 128, BF16)
    routings = [ids, *rng.integers(-2, 3, (ROUTINGS - 1, *ids.shape), np.int32)]
    expected = training.expected_layer(arrays, dy, ids, recipe=recipe)
    step = training.layer_step(recipe=recipe)
    assert_repeats(backend, rng, stress, step, (arrays, dy, routings), expected)


@pytest.mark.parametrize("stored", ["blockwise", "mxfp4", "int4"])
def test_a_long_run_of_adapters(gpu, rng, stress, stored):
    step = tuning.Step(stored, "blockwise", 16)
    trained, frozen, dy, values = step.make_inputs(rng, 1200, 4, 24, 1024, 512)
    routings = list(rng.integers(-2, 24, (ROUTINGS, 1200, 4), np.int32))
    expected = step.expected(values, dy, routings[0])

    def tune(arrays, dy, ids):
        return step.call({name: arrays[name] for name in trained}, arrays["frozen"], dy, ids)

    data = trained | {"frozen": frozen}, dy, routings
    assert_repeats(gpu, rng, stress, tune, data, expected, ["product", "mma_thin"])


@pytest.mark.parametrize(
    ("stored", "recipe", "tokens"),
    [
        *(("blockwise", "blockwise", tokens) for tokens in (1, 12, 24)),
        *((stored, None, tokens) for stored in ("mxfp4", "int4") for tokens in (12, 24)),
        *(("mxfp4", "blockwise", tokens) for tokens in (3, 200, 1500)),
    ],
)
def test_a_long_run_of_served_layers(gpu, rng, stress, stored, recipe, tokens):
    """Each kernel starts while the one before it runs, so a missing wait would show here."""
    layer = serving.Layer(stored, recipe, BF16, "swiglu")
    given, values = layer.make_inputs(rng, tokens, 4, 32, 1024, 512)
    routings = list(rng.integers(-8, 32, (ROUTINGS, tokens, 4), np.int32))
    expected = {"y": layer.expected(values, routings[0])}

    def serve(given, _, ids):
        return {"y": layer.call(given, ids)}

    assert_repeats(gpu, rng, stress, serve, (given, given["x"], routings), expected, ["product"])


def assert_repeats(backend, rng, stress, function, data, expected, kernels=("quantize", "product")):
    """`expected` is what the first routing gives."""
    arrays, device_dy, routings = jax.device_put(data)

    def checked_step(wrong, expected, *args):
        """Count on the device, so that the steps run back to back."""
        results = function(*args)
        differences = [jnp.sum(results[name] != expected[name]) for name in results]
        return wrong + sum(differences), results

    step = jax.jit(checked_step, compiler_options=GRAPHS)
    wrong = jax.device_put(np.int32(0))
    with backend.launching(*kernels):
        placeholder = arrays | {"y": device_dy}
        first = [step(wrong, placeholder, arrays, device_dy, sizes)[1] for sizes in routings]
        training.assert_step_within(to_host(first[0]), expected, 0.1)

    memory = []
    for _ in range(5):
        for index in rng.integers(ROUTINGS, size=2000 if stress else 20):
            wrong = step(wrong, first[index], arrays, device_dy, routings[index])[0]
        assert int(wrong) == 0
        memory.append(memory_in_use(backend.device))
    in_flight = 8 << 20  # buffers of the last few steps may not have been released yet
    assert min(used for used, _ in memory[-2:]) <= memory[0][0] + in_flight
    assert memory[-1][1] <= memory[0][1]


def test_a_cuda_graph_replays_with_new_sizes(gpu_backend, rng):
    """A handler runs while a graph is captured, and not when it is replayed."""
    arrays = {"x": inputs.integers(rng, (128, 128)), "w": inputs.integers(rng, (3, 128, 128))}
    dy = inputs.integers(rng, (128, 128))
    on_device = jax.device_put((arrays, dy))
    step = jax.jit(training.ragged_dot_step(), compiler_options=GRAPHS)

    def launches_in(rounds):
        before = sum(cuda.launch_counts().values())
        for sizes in [(128, 0, 0), (0, 0, 128), (1, 126, 1)] * rounds:
            actual = jax.tree.map(np.array, step(*on_device, device_sizes(*sizes)))
            expected = training.expected_dense(arrays, dy, oracle.group_rows(sizes, 128))
            training.assert_step_within(actual, expected, 0)
        return sum(cuda.launch_counts().values()) - before

    assert launches_in(3) > 0
    products_without_a_graph = 3 * 3 * 20
    assert launches_in(20) < products_without_a_graph


def test_calls_from_several_threads(backend, rng, stress):
    arrays, dy, routings = make_inputs(rng)
    arrays, dy, routings = jax.device_put((arrays, dy, routings), backend.device)
    step = jax.jit(mlp_step)

    def work(order):
        with activated(backend.name):
            return [(index, to_host(step(arrays, dy, routings[index]))) for index in order]

    orders = rng.integers(ROUTINGS, size=(4, 100 if stress else 10))
    with backend.launching("product"), concurrent.futures.ThreadPoolExecutor(4) as pool:
        concurrently = list(pool.map(work, orders))  # the first calls race too
    alone = dict(work(range(ROUTINGS)))
    for results in concurrently:
        for index, result in results:
            assert_same_bits(result, alone[index])
