"""Comparisons with the oracle, at the documented tolerances."""

import numpy as np
import pytest
from inputs import live_rows
from oracle import BF16, F64


def tolerance(dtype, count):
    """The bound for a product's result. Few bfloat16 roundings need not average out."""
    if dtype != BF16:
        return 1e-3
    return 3e-3 if count >= 1000 else 5e-3


def assert_within(actual, expected, bound, name="result"):
    """A relative error in the Frobenius norm, which must be exactly 0 where 0 is expected."""
    assert actual.shape == expected.shape
    difference = actual.astype(F64) - expected
    error, size = np.linalg.norm(difference), np.linalg.norm(expected.astype(F64))
    if not error <= bound * size:
        wrong = np.argwhere(~(np.abs(difference) <= 8 * bound * size / np.sqrt(expected.size)))
        where = f", mostly from {wrong.min(axis=0)} to {wrong.max(axis=0)}" if len(wrong) else ""
        raise AssertionError(
            f"{name} {actual.shape} is off by {error:.3g} in {size:.3g}, above {bound}{where}"
        )


def assert_groups_close(actual, expected, spans=None, bound=None, name="result"):
    """Compare each member of a stack, or each of `spans` of rows, outside which all is zero."""
    assert actual.shape == expected.shape
    for group, index in enumerate(range(len(expected)) if spans is None else spans):
        limit = bound or tolerance(actual.dtype, expected[index].size)
        assert_within(actual[index], expected[index], limit, f"group {group} of {name}")
    if spans is not None:
        assert_equal(actual[~live_rows(spans, len(actual))], 0, f"dead rows of {name}")


def assert_equal(actual, expected, name=""):
    """Equal by value, so that zeros of either sign match, and NaN matches NaN."""
    actual, expected = np.asarray(actual).astype(F64), np.asarray(expected).astype(F64)
    assert expected.ndim == 0 or actual.shape == expected.shape
    np.testing.assert_array_equal(actual, expected, err_msg=name)


def check_each(cases, results, check):
    """Call `check(case, result)` for a batch of cases, and report all that fail."""
    failures = []
    for case, result in zip(cases, results, strict=True):
        try:
            check(case, result)
        except AssertionError as error:
            failures.append(f"{case}: {' '.join(str(error).split())[:300]}")
    if failures:
        summary = f"{len(failures)} of {len(cases)} cases failed"
        pytest.fail("\n".join([summary, *failures[:12]]), pytrace=False)
