"""The sort by expert and the combination, at sizes that a whole layer's test cannot reach."""

import inputs
import numpy as np
import pytest
from checks import assert_equal
from oracle import BF16, F16, F32, F64

from jax_sgmm._src import ops


@pytest.mark.parametrize(
    ("tokens", "choices", "experts"),
    [(1, 1, 1), (33, 7, 3), (8192, 8, 128), (700, 3, 511), (700, 3, 512), (50001, 6, 1500)],
)
def test_the_sort_is_stable(platform, rng, tokens, choices, experts):
    even = rng.integers(-2, experts + 2, (tokens, choices), np.int32)
    run = platform.compile(lambda ids: ops.sort_by_expert(ids, experts), even)
    with platform.launching("sort"):
        for ids in (even, np.full_like(even, experts - 1), np.full_like(even, -(2**31))):
            routes, bounds = run(ids)
            named = np.flatnonzero((ids >= 0) & (ids < experts))
            order = named[np.argsort(ids.flat[named], kind="stable")]
            rows = np.full(ids.size, -1)
            rows[order] = np.arange(len(order))
            sizes = np.bincount(ids.flat[named], minlength=experts)
            assert_equal(bounds, np.stack([sizes.cumsum() - sizes, sizes.cumsum()], axis=1))
            assert_equal(routes.row_of_choice.ravel(), rows)
            assert_equal(routes.choice_of_row[: len(order)], order)
            assert_equal(routes.token_of_row[: len(order)], order // choices)
            assert 0 <= routes.token_of_row.min() <= routes.token_of_row.max() < tokens


@pytest.mark.parametrize(("rows_dtype", "dtype"), [(BF16, BF16), (BF16, F32), (F32, F16)], ids=str)
@pytest.mark.parametrize(("choices", "width"), [(1, 5), (3, 264), (37, 2056)])
@pytest.mark.cpu_every(4)
def test_combine_reads_only_live_rows(platform, rng, rows_dtype, dtype, choices, width):
    """Small integers add up exactly, so the result is rounded once."""
    row_of_choice = rng.permutation(20 * choices).astype(np.int32).reshape(20, choices)
    dead = row_of_choice >= 15 * choices
    rows, gates = (
        inputs.integers(rng, (dead.size, width), rows_dtype),
        inputs.integers(rng, dead.shape),
    )
    terms = np.where(dead[..., None], 0, rows[row_of_choice].astype(F64))
    expected = (terms * gates[..., None]).sum(axis=1), terms.sum(axis=1)
    rows[15 * choices :], gates[dead], row_of_choice[dead] = np.nan, np.nan, -1

    def run(rows, row_of_choice, gates):
        return [ops.combine(rows, row_of_choice, weights, dtype) for weights in (gates, None)]

    actual = platform.run(run, rows, row_of_choice, gates, launches=["combine"])
    for result, exact in zip(actual, expected, strict=True):
        assert_equal(result, exact.astype(dtype))
