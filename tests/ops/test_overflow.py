"""A finite result does not pass through an infinity on its way."""

import jax
import numpy as np
import pytest
from checks import assert_equal
from oracle import E4M3, F16, F32

from jax_sgmm import Quantized, quantize, ragged_dot, scaled_grouped_mm


def test_the_bias_gradient_of_a_k_grouped_gemm_is_added_in_float32(platform):
    def dbias(a, b, bias):
        y, pull_back = jax.vjp(lambda x: scaled_grouped_mm(a, b, [4], bias=x, out_dtype=F16), bias)
        return pull_back(np.full(y.shape, 32, F16))[0]

    args = np.ones((3001, 4), F16), np.ones((4, 8), F16), np.ones((1, 8), F32)
    assert_equal(platform.run(dbias, *args), 96032)


def test_the_members_of_a_batch_are_added_before_rounding(platform):
    def loss(w, x):
        return jax.vmap(lambda x: ragged_dot(x, w, [4], recipe=None))(x).astype(F32).sum()

    x = np.stack([np.full((4, 8), value, F16) for value in (20000, -19008)])
    assert_equal(platform.run(jax.grad(loss), np.zeros((1, 8, 8), F16), x), 3968)


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_a_value_that_rounds_up_to_two_to_the_128(cpu, recipe):
    def results(huge, small):
        frozen = quantize(huge[None], recipe, axis=1)
        y, pull_back = jax.vjp(lambda w: ragged_dot(huge, w, [1], recipe=recipe), small[None])
        z, to_tokens = jax.vjp(lambda x: ragged_dot(x, frozen, [1], recipe=recipe), small)
        return y, pull_back(small)[0][0], z, to_tokens(small)[0], frozen.dequantize()[0] * 2**-20

    huge, small = np.full((1, 1), 3.38e38, F32), np.full((1, 1), 2**-20, F32)
    np.testing.assert_allclose(cpu.run(results, huge, small), 2.0**108, rtol=2**-7)


def test_a_large_scale_may_meet_a_small_one(cpu):
    def results(data, scale, small):
        alone = Quantized(data, scale, block=(1, 128))
        shrunk = Quantized(data, scale, block=(1, 128), group_scale=small[0, 0])
        return scaled_grouped_mm(alone, small, out_dtype=F32), shrunk.dequantize()

    args = np.full((1, 1), 448, E4M3), np.full((1, 1), 2.0**127, F32), np.full((1, 1), 2**-20, F32)
    assert_equal(cpu.run(results, *args), 448 * 2.0**107)
