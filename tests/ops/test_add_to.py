"""`scaled_grouped_mm(..., add_to=...)`."""

import gemm_cases
import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import assert_equal, assert_within
from gemm_cases import Problem, Side
from inputs import device_sizes
from oracle import BF16, F16, F32, F64

from jax_sgmm import quantize, scaled_grouped_mm

SIZES = device_sizes(37, 0, 130, 1)


@pytest.mark.parametrize("side", [Side("blockwise"), Side("mxfp8"), Side(None, BF16)], ids=repr)
@pytest.mark.parametrize("form", gemm_cases.FORMS)
@pytest.mark.cpu_every(4)
def test_every_form(backend, rng, form, side):
    problem = Problem(form, side, side, len(SIZES), 200, 136, 75 if side.recipe == "mxfp8" else 264)
    a, b, bias = problem.make_inputs(rng, SIZES)
    product, added = problem.expected(a, b, bias, SIZES)
    totals = [inputs.normal(rng, product.shape, dtype, 16) for dtype in (BF16, F16, F32)]

    def run(a, b, bias, sizes, totals):
        operands = (*problem.operands(a, b, sizes), sizes if problem.ragged else None)
        return [scaled_grouped_mm(*operands, bias=bias, add_to=total) for total in totals]

    results = backend.run(run, a, b, bias, SIZES, totals, launches=["product"])
    for result, total in zip(results, totals, strict=True):
        assert result.dtype == total.dtype
        assert_within(result, total.astype(F64) + product + added, 3e-3)
        untouched = product + added == 0
        assert_equal(result[untouched], total[untouched])


def test_the_sum_is_rounded_once(backend):
    """257 is no bfloat16, but 257 + 1 is."""
    a, b = np.ones((8, 257), BF16), np.ones((257, 8), BF16)
    run = lambda a, b, total: scaled_grouped_mm(a, b, add_to=total)  # noqa: E731
    assert_equal(backend.run(run, a, b, np.ones((8, 8), BF16)), 258)


@pytest.mark.parametrize("quantized", [False, True])
def test_gradients(platform, rng, quantized):
    x, w = inputs.integers(rng, (200, 16)), inputs.integers(rng, (4, 16, 24))
    total, dy = (inputs.integers(rng, (200, 24)) for _ in range(2))

    def product(x, w, total):
        w = quantize(w, axis=1, differentiable=True) if quantized else w
        return scaled_grouped_mm(x, w, SIZES, add_to=total)

    dx, dw, dtotal = platform.run(lambda dy, *a: jax.vjp(product, *a)[1](dy), dy, x, w, total)
    expected = oracle.dense(x, w, oracle.group_rows(SIZES, 200))[1](dy)
    assert_equal(dx, expected["x"])
    assert_equal(dw, expected["w"])
    assert_equal(dtotal, dy)


def test_under_vmap_with_a_shared_total(platform, rng):
    x, w = inputs.integers(rng, (2, 200, 16)), inputs.integers(rng, (4, 16, 24))
    total, spans = inputs.integers(rng, (200, 24)), oracle.group_rows(SIZES, 200)
    batch = jax.vmap(
        lambda x, w, total: scaled_grouped_mm(x, w, SIZES, add_to=total), (0, None, None)
    )
    expected = [total + oracle.dense(member, w, spans)[0] for member in x]
    assert_equal(platform.run(batch, x, w, total), np.stack(expected))


def test_a_donated_total_is_written_in_place(gpu):
    x, total = jnp.ones((256, 1024), BF16), jnp.ones((4, 1024, 1024), F32)

    def accumulate(total, x):
        columns = quantize(x, "blockwise", SIZES, axis=0)
        return scaled_grouped_mm(columns.mT, columns, SIZES, add_to=total)

    compiled = jax.jit(accumulate, donate_argnums=0).lower(total, x).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == total.nbytes > 8 * memory.temp_size_in_bytes
    assert_equal(compiled(total, x)[:, 0, 0], SIZES + 1)


def test_a_total_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"add_to.*\(3, 8\)"):
        scaled_grouped_mm(np.ones((3, 4), F32), np.ones((4, 8), F32), add_to=np.ones((1, 8), F32))
