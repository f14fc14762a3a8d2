"""dgrad through frozen, quantized weights, which Hopper reads as they are stored."""

import inputs
import jax
import numpy as np
import pytest
import serving
from checks import assert_equal, assert_within
from inputs import device_sizes
from oracle import BF16, F64

from jax_sgmm import ragged_dot

FORMATS = ["mxfp4", "nvfp4", "int4", "blockwise", "rowwise", "tensorwise", "mxfp8", "int4/128"]
SIZES = device_sizes(1, 33, 0, 65, 97, 150)


def dgrad(dy, w, sizes, recipe=None):
    x = np.zeros((len(dy), w.shape[1]), BF16)
    return jax.vjp(lambda x: ragged_dot(x, w, sizes, recipe=recipe), x)[1](dy)[0]


@pytest.mark.cpu_every(7)
@pytest.mark.parametrize(("k", "n"), [(32, 8), (288, 136), (544, 648)])
@pytest.mark.parametrize("stored", FORMATS)
def test_each_weight_reaches_its_own_place(backend, rng, stored, k, n):
    """Each row of `dy` picks one column of its expert's weights."""
    w, value = inputs.stored_weights(rng, len(SIZES), k, n, stored)
    groups = np.repeat(np.arange(len(SIZES)), SIZES)
    columns = rng.integers(n, size=len(groups) + 3)
    actual = backend.run(
        dgrad, np.eye(n, dtype=BF16)[columns], w, SIZES, launches=["hopper_transposed"]
    )
    np.testing.assert_allclose(
        actual[:-3].astype(F64), value[groups, :, columns[:-3]], rtol=1.01 * 2**-8
    )
    assert_equal(actual[-3:], 0)


@pytest.mark.cpu_every(9)
@pytest.mark.parametrize("recipe", [None, "blockwise", "rowwise", "tensorwise", "mxfp8"])
@pytest.mark.parametrize("stored", FORMATS[:6])
def test_gradients_in_each_recipe(backend, rng, stored, recipe):
    w, value = inputs.stored_weights(rng, len(SIZES), 288, 416, stored)
    dy = inputs.integers(rng, (SIZES.sum(), 416)).astype(BF16)
    call = lambda *args: dgrad(*args, recipe)  # noqa: E731
    in_fp8 = stored in ("blockwise", "tensorwise") and recipe in ("blockwise", "rowwise")
    kernel = "hopper_fp8_transposed" if in_fp8 else "hopper_transposed"
    actual = backend.run(call, dy, w, SIZES, launches=[kernel])
    parts = np.split(dy.astype(F64), np.cumsum(SIZES)[:-1])
    expected = np.concatenate([part @ weight.T for part, weight in zip(parts, value, strict=True)])
    assert_within(actual, expected, 1e-1 if recipe in ("rowwise", "tensorwise") else 4e-3)


@pytest.mark.cpu_every(3)
@pytest.mark.parametrize(("k", "n"), [(32, 16), (288, 144), (544, 656)])
def test_each_fp8_weight_is_transposed_to_its_own_place(backend, rng, k, n):
    w, value = inputs.stored_weights(rng, len(SIZES), k, n, "blockwise")
    groups = np.repeat(np.arange(len(SIZES)), SIZES)
    columns = rng.integers(n, size=len(groups))
    call = lambda *args: dgrad(*args, "blockwise")  # noqa: E731
    actual = backend.run(
        call, np.eye(n, dtype=BF16)[columns], w, SIZES, launches=["hopper_fp8_transposed"]
    )
    np.testing.assert_allclose(actual.astype(F64), value[groups, :, columns], rtol=2**-8)


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("stored", FORMATS[:5])
def test_no_temporary_has_the_size_of_the_weights(gpu_backend, rng, stored, halves):
    if gpu_backend.name != "hopper":
        pytest.skip("other GPUs upcast the weights first")
    layer, experts, width = serving.Layer(stored, "blockwise", BF16, "swiglu", halves), 16, 512
    given, _ = layer.make_inputs(rng, 16, 2, experts, width, width)

    def step(given, ids):
        return jax.grad(lambda x: layer.call(given | {"x": x}, ids).sum())(given["x"])

    least_weight_bytes = experts * width * width // 2
    assert (
        gpu_backend.temporary_bytes(step, given, np.zeros((16, 2), np.int32)) < least_weight_bytes
    )
