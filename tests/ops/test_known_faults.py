"""Inputs on which other grouped matmuls have failed. Each stands for a kind of fault.

Most use ones for `x` and `dy` and fill `w[g]` with `g % 8 + 1`, so that the right values can be
read off. That cannot see swapped rows or columns, so each is repeated with small random integers.
"""

import inputs
import jax
import numpy as np
import oracle
import pytest
import training
from checks import assert_equal
from inputs import device_sizes
from oracle import BF16, E2M1, E4M3, F32
from training import dense_step, expected_dense, ragged_dot_step

from jax_sgmm import Quantized, interop, quantize, ragged_dot, scaled_grouped_mm

STEPS = {
    "ragged_dot": ragged_dot_step("blockwise"),
    "grouped_dense": dense_step("blockwise"),
    "mxfp8": ragged_dot_step("mxfp8"),
    "unquantized": ragged_dot_step(None),
}


def ones(rows, groups, k=128, n=128):
    fill = np.arange(groups, dtype=F32) % 8 + 1
    arrays = {"x": np.ones((rows, k), F32), "w": np.ones((groups, k, n), F32) * fill[:, None, None]}
    return arrays, np.ones((rows, n), F32)


class Experiment:
    """Compiled steps for one shape, which check themselves against the oracle on each call."""

    def __init__(self, backend, rng, arrays, dy, *routing, steps=None):
        self.backend, self.rng, self.arrays, self.dy = backend, rng, arrays, dy
        steps = steps or backend.sample(list(STEPS.values()), 1, rng)
        self.run = backend.compile(
            lambda *args: [step(*args) for step in steps], arrays, dy, *routing
        )

    def __call__(self, sizes, *offset, garbage=np.nan):
        """The results for the given arrays, after a trial with random integers in their place."""
        spans = oracle.group_rows(sizes, len(self.dy), *offset, count=len(self.arrays["w"]))
        random = jax.tree.map(lambda x: inputs.integers(self.rng, x.shape), (self.arrays, self.dy))
        for arrays, dy in (random, (self.arrays, self.dy)):
            arrays = arrays | {"x": inputs.poisoned(arrays["x"], spans, garbage)}
            dy = inputs.poisoned(dy, spans, garbage)
            results = self.run(arrays, dy, device_sizes(*sizes), *offset)
            for result in results:
                training.assert_step_within(result, expected_dense(arrays, dy, spans), 0)
        return results[0]


def test_empty_groups_have_zero_gradients(backend, rng):
    experiment = Experiment(backend, rng, *ones(32, 18, k=64, n=43), np.zeros(18, np.int32))
    used = [5, 6, 5, 6, 5, 5]
    with backend.launching("product"):
        for sizes in (used + [0] * 12, [0] * 12 + used, [0, 3] * 9):
            assert_equal(experiment(sizes)["w"][:, -1, -1], sizes)


@pytest.mark.cpu_every(0)
@pytest.mark.timeout(180, method="thread")
def test_tiles_without_work_do_not_hang(backend):
    args = jax.device_put((*ones(24, 4), device_sizes(0, 8, 0, 16)))
    step = jax.jit(ragged_dot_step())
    with backend.launching("product"):
        for _ in range(1000):
            result = step(*args)
        assert_equal(np.asarray(result["w"])[:, 0, 0], [0, 8, 0, 16])


@pytest.mark.parametrize("rows", [0, 256])
def test_no_tokens_on_this_shard(backend, rng, rows):
    result = Experiment(backend, rng, *ones(rows, 4, k=224, n=256), np.zeros(4, np.int32))([0] * 4)
    assert_equal(result["y"], np.zeros((rows, 256)))
    assert_equal(result["w"], 0)


def test_garbage_in_dead_rows(backend, rng):
    experiment = Experiment(backend, rng, *ones(8, 3, k=4, n=2), np.zeros(3, np.int32))
    for garbage in (np.nan, 3e38):
        result = experiment([2, 0, 3], garbage=garbage)
        assert_equal(result["y"][:, 0], [4, 4, 12, 12, 12, 0, 0, 0])
        assert_equal(result["x"][:, 0], [2, 2, 6, 6, 6, 0, 0, 0])
        assert_equal(result["w"][:, 0, 0], [2, 0, 3])


@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_dead_rows_miss_the_bias(backend, rng, recipe):
    arrays, dy = ones(512, 3)
    arrays["bias"] = np.ones((3, 128), F32)
    routing, steps = np.zeros(3, np.int32), [dense_step(recipe)]
    result = Experiment(backend, rng, arrays, dy, routing, steps=steps)([3, 0, 5])
    assert_equal(result["y"][8:], 0)
    assert_equal(result["bias"][:, 0], [3, 0, 5])


def test_no_scale_spans_two_experts(backend, rng):
    arrays, dy = ones(64, 2)
    arrays["x"][:44], arrays["x"][44:] = 2.0**20, 2.0**-10
    recipes = backend.sample(oracle.RECIPES, 2, rng)
    results = backend.run(
        lambda *args: [ragged_dot_step(recipe)(*args)["w"] for recipe in recipes],
        *(arrays, dy, device_sizes(44, 20)),
    )
    for recipe, dw in zip(recipes, results, strict=True):
        inexact_scale = recipe in ("rowwise", "tensorwise")
        np.testing.assert_allclose(dw[1], 20 * 2.0**-10, rtol=1e-3 if inexact_scale else 0)


def test_zero_and_tiny_blocks(backend):
    arrays, dy = ones(4, 1)
    arrays["x"][1], arrays["x"][2], arrays["x"][2, 5] = 0, 1e-36, 9e-40
    for recipe in ("blockwise", "mxfp8"):
        result = backend.run(ragged_dot_step(recipe), arrays, dy, device_sizes(4))
        assert_equal(result["y"][[0, 1, 3], 0], [128, 0, 128])
        assert ((result["y"][2] >= 0) & (result["y"][2] < 2e-34)).all()
        assert_equal(result["w"], 2)


def test_the_accumulator_is_not_short(backend, rng):
    experiment = Experiment(
        backend, rng, *ones(65536, 1, k=16, n=16), device_sizes(0), steps=[STEPS["ragged_dot"]]
    )
    assert_equal(experiment([65536])["w"], 65536)


def test_a_non_finite_value_spoils_its_row_alone(backend, rng):
    x, w = inputs.normal(rng, (70, 256)), inputs.normal(rng, (2, 256, 128), scale=1e-3)
    sizes = device_sizes(30, 40)
    run = backend.compile(ragged_dot, x, w, sizes)
    clean = run(x, w, sizes)
    for garbage in (np.nan, np.inf):
        x[30, 200] = garbage
        y = run(x, w, sizes)
        assert not np.isfinite(y[30]).any()
        assert_equal(np.delete(y, 30, axis=0), np.delete(clean, 30, axis=0))


def test_scales_are_not_rounded_to_powers_of_two(backend):
    w = Quantized(np.ones((1, 128, 128), E4M3), np.full((1, 1, 1), 0.75, F32), block=(128, 128)).mT
    x = np.ones((8, 128), BF16)
    tokens = Quantized(x.astype(E4M3), np.ones((8, 1), F32), block=(1, 128))
    products = backend.run(lambda w, *xs: [scaled_grouped_mm(x, w, [8]) for x in xs], w, x, tokens)
    assert_equal(products, 96)


def test_fused_halves_keep_their_own_scales(backend):
    halves = np.repeat(np.array([[1, 4]], F32), 64, axis=1)
    data, scale = np.ones((1, 128, 128), E2M1), np.ones((1, 128, 8), E4M3)
    w = Quantized(data, scale, block=(1, 16), group_scale=halves).mT
    y = backend.run(lambda x, w: scaled_grouped_mm(x, w, [8]), np.ones((8, 128), BF16), w)
    assert_equal(y[:, :64], 128)
    assert_equal(y[:, 64:], 512)


def test_the_even_element_is_the_low_nibble(backend):
    def first_rows(x, packed, mx_scales, nv_scales):
        mx = interop.from_mxfp4(packed.reshape(1, 16, 4, 16), mx_scales)
        nv = interop.from_nvfp4(packed, nv_scales, np.array([0.25], F32))
        return [scaled_grouped_mm(x, w, [2]) for w in (mx, nv)]

    packed = np.full((1, 16, 64), 0x21, np.uint8)
    scales = np.full((1, 16, 4), 128, np.uint8), np.full((1, 16, 8), 2, E4M3)
    mx, nv = backend.run(first_rows, np.eye(2, 128).astype(BF16), packed, *scales)
    assert_equal(mx[:, 0], [1, 2])
    assert_equal(nv[:, 0], [0.25, 0.5])


def test_a_traced_expert_offset(backend, rng):
    experiment = Experiment(backend, rng, *ones(10, 2), np.zeros(4, np.int32), np.int32(0))
    result = experiment([2, 3, 1, 4], np.int32(1))
    assert_equal(result["y"][:, 0], [0, 0, 128, 128, 128, 256, 0, 0, 0, 0])
    assert_equal(result["w"][:, 0, 0], [3, 1])


def test_one_program_serves_any_sizes(backend, rng):
    experiment = Experiment(backend, rng, *ones(128, 3), np.zeros(3, np.int32))
    for sizes in ([128, 0, 0], [0, 0, 128], [1, 126, 1], [5, 0, 11]):
        assert_equal(experiment(sizes)["w"][:, 0, 0], sizes)


def test_sizes_past_the_end(backend, rng):
    experiment = Experiment(backend, rng, *ones(8, 3), np.zeros(3, np.int32))
    largest = 2**31 - 1
    for sizes, meaning in [
        ([6, 0, 6], [6, 0, 2]),
        ([-3, 5, 0], [0, 5, 0]),
        ([largest, largest, 0], [8, 0, 0]),
        ([1, largest, largest], [1, 7, 0]),
        ([-largest - 1, 2, largest], [0, 2, 6]),
    ]:
        assert_equal(experiment(sizes)["w"][:, 0, 0], meaning)


def test_unsigned_sizes_do_not_wrap(platform):
    arrays, dy = ones(8, 3, k=16, n=16)
    result = platform.run(ragged_dot_step(), arrays, dy, np.array([2, 2**32 - 1, 1], np.uint32))
    assert_equal(result["w"][:, 0, 0], [2, 6, 0])


def test_no_temporary_grows_with_groups_times_rows(platform):
    groups, rows, k, n = 64, 262144, 2560, 1280
    x, w, dy = (
        jax.ShapeDtypeStruct(shape, BF16) for shape in [(rows, k), (groups, k, n), (rows, n)]
    )
    sizes = jax.ShapeDtypeStruct((groups,), np.int32)
    needed = platform.temporary_bytes(ragged_dot_step(), {"x": x, "w": w}, dy, sizes)
    in_float32 = 4 * (x.size + w.size + dy.size)
    assert needed < 4 * in_float32 < groups * rows * n


@pytest.mark.cpu_every(0)
def test_4096_groups(backend, rng):
    steps = [STEPS["grouped_dense"], STEPS["unquantized"]][: 2 if backend.on_gpu else 1]
    sizes = inputs.random_sizes(rng, 4096, 9000)
    experiment = Experiment(backend, rng, *ones(9100, 4096, k=16, n=16), sizes, steps=steps)
    assert_equal(experiment(sizes)["w"][:, 0, 0], sizes)


@pytest.mark.parametrize("recipe", ["blockwise", "tensorwise"])
def test_other_sizes_than_an_operand_was_quantized_with(backend, recipe):
    x, made_with, other = np.ones((300, 16), F32), [100, 50, 150], np.array([100, 150, 50])
    tiled = quantize(x, recipe, made_with, axis=0)
    with pytest.raises(ValueError, match=r"group_sizes.*a was quantized"):
        scaled_grouped_mm(tiled.mT, tiled, other)
    dw = backend.run(lambda q, sizes: scaled_grouped_mm(q.mT, q, sizes), tiled, other)
    assert (dw[0] == 100).all() and np.isnan(dw[1:]).all()
