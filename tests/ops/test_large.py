"""Tensors past 2^31 elements, where a 32-bit offset would wrap. Each test needs under 20 GB."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import training
from inputs import device_sizes
from oracle import BF16
from training import dense_step, expected_dense

pytestmark = pytest.mark.xdist_group("large")  # one process, so that their memory does not add up

ROWS, LAST_GROUP = 300_000, 150


@pytest.fixture(autouse=True)
def enough_memory():
    if jax.default_backend() == "gpu" and jax.devices()[0].memory_stats()["bytes_limit"] < 24e9:
        pytest.skip("needs 24 GB of GPU memory")


def pattern(xp, *positions):
    """Integers from -4 to 4 that depend on every index, on the device or in NumPy."""
    mixed = xp.uint32(0)
    for index in xp.ix_(*(index.astype(xp.uint32) for index in positions)):
        mixed = (mixed + index) * xp.uint32(2654435761)
        mixed ^= mixed >> 15
    return ((mixed % 9).astype(xp.int32) - 4).astype(BF16)


def arrays_for(xp, rows, groups, k, n):
    """`x`, `w` and `dy` at some row and group numbers."""
    k, n = xp.arange(k), xp.arange(n)
    return {"x": pattern(xp, rows, k), "w": pattern(xp, groups, k, n)}, pattern(xp, rows + 1, n)


def assert_last_group(backend, recipe, sizes, k, n):
    rows, groups, last = int(sizes.sum()), len(sizes), int(sizes[-1])

    def last_group(sizes):
        arrays, dy = arrays_for(jnp, jnp.arange(rows), jnp.arange(groups), k, n)
        result = dense_step(recipe)(arrays, dy, sizes)
        return {"y": result["y"][-last:], "x": result["x"][-last:], "w": result["w"][-1:]}

    with backend.launching("product"):
        actual = jax.device_get(jax.jit(last_group)(sizes))
    spans = [slice(0, last)]
    arrays, dy = arrays_for(np, np.arange(rows - last, rows), np.array([groups - 1]), k, n)
    training.assert_step_close(actual, expected_dense(arrays, dy, spans, recipe=recipe), spans)


TALL = device_sizes(*[(ROWS - LAST_GROUP) // 5] * 5, LAST_GROUP)
WIDE_SIDES = pytest.mark.parametrize(("k", "n"), [(128, 7168), (7168, 128)])


@WIDE_SIDES
@pytest.mark.parametrize("recipe", ["blockwise", None])
def test_the_last_row(gpu_backend, recipe, k, n):
    assert_last_group(gpu_backend, recipe, TALL, k, n)


@pytest.mark.parametrize("recipe", [r for r in oracle.RECIPES if r != "blockwise"])
def test_the_last_row_of_each_quantizer(gpu, recipe):
    assert_last_group(gpu, recipe, TALL, 7168, 128)


def test_the_last_expert(gpu_backend):
    assert_last_group(gpu_backend, "blockwise", device_sizes(*[0] * 255, 40), 7168, 2048)


def test_the_last_expert_without_a_recipe(gpu):
    assert_last_group(gpu, None, device_sizes(*[0] * 255, 40), 7168, 2048)
