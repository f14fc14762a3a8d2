"""One call of `scaled_grouped_mm`: its operands, and its comparison with the oracle."""

from typing import NamedTuple

import inputs
import numpy as np
import oracle
from checks import assert_groups_close, check_each
from oracle import BF16, F32, F64

from jax_sgmm import quantize, scaled_grouped_mm

# Named for what the sizes split; the last two take none.
FORMS = ("m_grouped", "k_grouped", "n_grouped", "batched", "dense")
SHORT_ACCUMULATOR_BOUND = 1e-2  # for values of both signs and K up to a few thousand


class Side(NamedTuple):
    """An operand's format. Without a recipe it is a plain array of dtype `element`."""

    recipe: str | None
    element: np.dtype | None = None
    block: tuple | None = None

    def __repr__(self):
        block = self.block and "{}x{}".format(*self.block)
        return "_".join(
            str(part) for part in (self.recipe, self.element, block) if part is not None
        )

    @property
    def dtype(self):
        return BF16 if self.recipe else self.element

    def operand(self, x, sizes, axis):
        if self.recipe is None:
            return x
        return quantize(x, self.recipe, sizes, axis=axis, dtype=self.element, block=self.block)

    def seen(self, axis, matrix, stack=False):
        form = oracle.value_format(self.recipe, self.element, stack=stack)
        return oracle.seen_along(
            axis, matrix, form._replace(block=self.block) if self.block else form
        )


class Problem(NamedTuple):
    """A form and its dimensions. `length` is the one that sizes split, or else the rows of `a`."""

    form: str
    a: Side
    b: Side
    groups: int
    length: int
    k: int  # the other dimension of the result where sizes split K
    n: int

    @property
    def ragged(self):
        return self.form in FORMS[:3]

    def make_inputs(self, rng, sizes):
        """What `a` and `b` are made from, and a bias. A split dimension comes first."""
        groups, length, k, n = self[3:]
        a_shape, b_shape, bias_shape = {
            "m_grouped": ((length, k), (groups, k, n), (groups, n)),
            "k_grouped": ((length, k), (length, n), (groups, n)),
            "n_grouped": ((groups, n, k), (length, k), (length,)),
            "batched": ((groups, length, k), (groups, k, n), (groups, n)),
            "dense": ((length, k), (k, n), (n,)),
        }[self.form]
        a, b = inputs.varied(rng, a_shape, self.a.dtype), inputs.varied(rng, b_shape, self.b.dtype)
        if self.ragged:
            spans = oracle.group_rows(sizes, length)
            a, b = (inputs.poisoned(x, spans) if x.ndim == 2 else x for x in (a, b))
        return a, b, inputs.normal(rng, bias_shape, scale=4)

    def operands(self, a, b, sizes):
        if self.form == "k_grouped":
            return self.a.operand(a, sizes, 0).mT, self.b.operand(b, sizes, 0)
        if self.form == "n_grouped":
            return self.a.operand(a, None, -1), self.b.operand(b, sizes, -1).mT
        return self.a.operand(a, sizes if self.ragged else None, -1), self.b.operand(b, None, -2)

    def expected(self, a, b, bias, sizes):
        """The product and the bias, as they add up in the result."""
        left, right, bias = self.a.seen, self.b.seen, bias.astype(F64)
        if self.form == "dense":
            return left(1, a) @ right(0, b), bias
        if self.form == "batched":
            pairs = zip(a, b, strict=True)
            return np.stack([left(1, x, True) @ right(0, w, True) for x, w in pairs]), bias[:, None]
        spans = oracle.group_rows(sizes, self.length)
        if self.form == "k_grouped":
            return np.stack([left(0, a[s]).T @ right(0, b[s]) for s in spans]), bias[:, None]
        product, added = np.zeros((2, self.length, self.n))
        for g, rows in enumerate(spans):
            if self.form == "m_grouped":
                product[rows], added[rows] = left(1, a[rows]) @ right(0, b[g], True), bias[g]
            else:
                product[rows], added[rows] = (
                    right(1, b[rows]) @ left(1, a[g], True).T,
                    bias[rows, None],
                )
        return (product, added) if self.form == "m_grouped" else (product.T, added.T)

    def assert_close(self, actual, expected, sizes, bound):
        if self.form == "n_grouped":
            actual, expected = actual.T, expected.T
        if self.form == "dense":
            actual, expected = actual[None], expected[None]
        split = self.form in ("m_grouped", "n_grouped")
        spans = oracle.group_rows(sizes, self.length) if split else None
        assert_groups_close(actual, expected, spans, bound)


class Output(NamedTuple):
    dtype: np.dtype = F32
    bias: bool = False
    fast_accum: bool = False


def call(problem, outputs, a, b, bias, sizes):
    """The product, once for each of `outputs`."""
    left, right = problem.operands(a, b, sizes)
    return [
        scaled_grouped_mm(
            left,
            right,
            sizes if problem.ragged else None,
            bias=bias if output.bias else None,
            out_dtype=output.dtype,
            fast_accum=output.fast_accum,
        )
        for output in outputs
    ]


def check(problem, outputs, results, a, b, bias, sizes):
    product, added = problem.expected(a, b, bias, sizes)
    for output, result in zip(outputs, results, strict=True):
        assert result.dtype == output.dtype
        bound = SHORT_ACCUMULATOR_BOUND if output.fast_accum else None
        try:
            problem.assert_close(result, product + added if output.bias else product, sizes, bound)
        except AssertionError as error:
            raise AssertionError(f"{output}: {error}") from None


def run_and_check(backend, rng, cases, launches=("product",)):
    """Run a batch of `(problem, outputs, sizes)` as one program."""
    data = [(*problem.make_inputs(rng, sizes), sizes) for problem, _, sizes in cases]

    def run(data):
        return [call(*case[:2], *arrays) for case, arrays in zip(cases, data, strict=True)]

    results = backend.run(run, data, launches=launches)
    outcomes = [
        (case[1], got, *arrays) for case, got, arrays in zip(cases, results, data, strict=True)
    ]
    check_each([case[0] for case in cases], outcomes, lambda problem, rest: check(problem, *rest))
