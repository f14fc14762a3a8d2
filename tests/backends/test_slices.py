"""Any operand may be a slice of a larger array, which XLA passes to a handler in place."""

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import training
from harness import assert_same_bits, to_host
from jax import lax
from oracle import BF16, E4M3, F32

import jax_sgmm
from jax_sgmm import interop

# XLA leaves a slice in place only if its size is aligned, as every array's is with these.
GROUPS, ROWS, K, N = 256, 1024, 128, 128
# Earlier versions copy every slice.
IN_PLACE = ["aligned_copy"] if jax.__version_info__ >= (0, 11) else []


def tokens(rng, width=K, dtype=BF16):
    return inputs.normal(rng, (ROWS, width), dtype)


def sizes(rng):
    return inputs.random_sizes(rng, GROUPS, ROWS - 9)


def stored_product(recipe):
    def make(rng):
        w, _ = inputs.stored_weights(rng, GROUPS, K, N, recipe)
        bias = inputs.normal(rng, (GROUPS, N))

        def product(x, w, sizes, bias):
            x = jax_sgmm.quantize(x) if recipe == "blockwise" else x
            return jax_sgmm.scaled_grouped_mm(x, w, sizes, bias=bias)

        return product, tokens(rng), w, sizes(rng), bias

    return make


def ragged_dot(rng):
    arrays = {"x": tokens(rng), "w": inputs.normal(rng, (GROUPS, K, N), BF16)}
    return training.ragged_dot_step(None), arrays, tokens(rng, N), sizes(rng)


def quantize_grad(rng):
    def call(dy, x, sizes):
        return jax_sgmm.quantize_grad(dy, "mxfp8", sizes, axis=(0, 1), activation="swiglu", x=x)

    return call, tokens(rng, N, F32), tokens(rng, 2 * N, F32), sizes(rng)


def quantize_packed(rng):
    def call(flat, rows, cols):
        return interop.quantize_packed(flat, rows, cols, axis=(0, 1))

    return call, tokens(rng).ravel(), np.full(64, 128, np.int32), np.full(64, 256, np.int32)


def pytorch_call(rng):
    def call(a, b, scale_a, scale_b, offs):
        rowwise = interop.ScalingType.RowWise
        return interop.scaled_grouped_mm(a, b.mT, scale_a, rowwise, scale_b, rowwise, offs=offs)

    a, b = tokens(rng, dtype=E4M3), inputs.normal(rng, (GROUPS, N, K), E4M3)
    scales = rng.random(ROWS, F32), rng.random((GROUPS, N), F32)
    return call, a, b, *scales, np.cumsum(sizes(rng), dtype=np.int32)


def moe_layer(rng):
    arrays = {"x": tokens(rng), "gates": rng.random((ROWS, 2), F32)}
    arrays |= training.mlp_weights(rng, 8, K, N, BF16)
    step = training.with_gradients(lambda ids, **rest: jax_sgmm.moe_layer(expert_ids=ids, **rest))
    return step, arrays, tokens(rng), rng.integers(8, size=(ROWS, 2), dtype=np.int32)


CALLS = {
    **{f"{name}_weights": stored_product(name) for name in ("nvfp4", "blockwise", "mxfp8")},
    **{make.__name__: make for make in (ragged_dot, quantize_grad, quantize_packed)},
    **{make.__name__: make for make in (pytorch_call, moe_layer)},
}


def embedded(array, offset):
    return np.concatenate([array.ravel()[:offset], array.ravel(), array.ravel()[: 16 - offset]])


@pytest.mark.parametrize("graphs", [False, True], ids=["stream", "graph"])
@pytest.mark.parametrize("name", CALLS)
def test_operands_at_any_offset(gpu, rng, name, graphs):
    function, *args = CALLS[name](rng)
    args = to_host(args)
    offsets = jax.tree.map(lambda _: int(rng.choice([1, 2, 3, 5, 7, 15])), args)

    def on_slices(larger):
        def cut(flat, like, offset):
            return flat[offset : offset + like.size].reshape(like.shape)

        return function(*jax.tree.map(cut, larger, args, offsets))

    options = {"xla_gpu_graph_min_graph_size": 1 if graphs else 1000}
    sliced = jax.jit(on_slices, compiler_options=options)
    expected = gpu.run(function, *args)
    with gpu.launching(*IN_PLACE):
        for _ in range(3):
            assert_same_bits(to_host(sliced(jax.tree.map(embedded, args, offsets))), expected)


def test_all_but_the_first_of_257_experts(platform, rng):
    w, value = inputs.stored_weights(rng, 257, 32, 16, "nvfp4")
    x = inputs.integers(rng, (256, 32), BF16)

    def product(x, w):
        rest = jax.tree.map(lambda leaf: leaf[1:], w)
        return jax_sgmm.scaled_grouped_mm(x, rest, [1] * 256, out_dtype=F32)

    expected = np.einsum("gk,gkn->gn", x.astype(np.float64), value[1:])
    np.testing.assert_allclose(platform.run(product, x, w), expected, rtol=1e-4, atol=1e-4)


def test_offsets_that_change_in_a_loop_for_operands_and_results(gpu, rng):
    x, w = inputs.integers(rng, (128, K), BF16), inputs.integers(rng, (2, K, N), BF16)
    step = x.size + 3

    def loop(flat, w):
        def body(i, out):
            x = lax.dynamic_slice(flat, (i * step,), (128 * K,)).reshape(128, K)
            y = jax_sgmm.scaled_grouped_mm(x, w, [128, 0], out_dtype=F32)
            return lax.dynamic_update_slice(out, y.ravel(), (i * step,))

        return lax.fori_loop(0, 5, body, jnp.full(5 * step, 7, F32))

    flat = np.tile(np.append(x, np.zeros(3, BF16)), 5)
    expected = np.tile(np.append(x.astype(F32) @ w[0].astype(F32), [7, 7, 7]), 5)
    np.testing.assert_array_equal(gpu.run(loop, flat, w), expected)
