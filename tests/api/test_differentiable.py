"""Straight-through gradients of `quantize`, and the gradient of `scaled_grouped_mm`."""

import inputs
import jax
import numpy as np
import oracle
import pytest
import training
from checks import assert_groups_close
from gemm_cases import FORMS, Problem, Side
from inputs import device_sizes
from oracle import BF16, E4M3, F32, F64
from training import with_gradients

from jax_sgmm import Quantized, quantize, quantize_weights, scaled_grouped_mm

SIZES = device_sizes(37, 0, 130, 1)
ROWS = 180
SPANS = oracle.group_rows(SIZES, ROWS)


@pytest.mark.parametrize(
    ("recipe", "axis", "activation"),
    [("blockwise", 1, None), ("mxfp4", 0, "swiglu"), ("tensorwise", 0, "gelu")],
)
def test_gradients_pass_straight_through_dequantize(platform, rng, recipe, axis, activation):
    x = inputs.poisoned(inputs.normal(rng, (ROWS, 86)), SPANS)
    dy = inputs.poisoned(inputs.normal(rng, (ROWS, 43 if activation == "swiglu" else 86)), SPANS)

    def value(sizes, x):
        options = {"axis": axis, "activation": activation, "differentiable": True}
        return quantize(x, recipe, sizes, **options).dequantize()

    actual = platform.run(with_gradients(value), {"x": x}, dy, SIZES, launches=["quantize"])
    assert_groups_close(actual["x"], oracle.activation_gradient(activation, x, dy), SPANS, 1e-5)
    exact, expected = oracle.activate(activation, x), np.zeros(dy.shape)
    for span in SPANS:
        expected[span] = oracle.seen_along(axis, exact[span], oracle.value_format(recipe))
    assert_groups_close(actual["y"], expected, SPANS, 1e-2)


def test_the_unquantized_value_is_a_fifth_leaf():
    x = np.ones((8, 32), BF16)
    plain, carrying = (
        jax.tree.leaves(
            jax.eval_shape(lambda x, d=flag: quantize(x, "nvfp4", [3, 5], differentiable=d), x)
        )
        for flag in (False, True)
    )
    assert (len(plain), len(carrying)) == (4, 5)
    assert (carrying[4].shape, carrying[4].dtype) == (x.shape, x.dtype)


class DifferentiableSide(Side):
    def operand(self, x, sizes, axis):
        return quantize(x, self.recipe, sizes, axis=axis, differentiable=True)


def product_gradients(problem, a, b, dy):
    """The cotangent times the other operand's value, for each group."""
    left, right, form = problem.a.seen, problem.b.seen, problem.form
    da, db = np.zeros(a.shape), np.zeros(b.shape)
    if form == "dense":
        return {"a": dy @ right(0, b).T, "b": left(1, a).T @ dy, "bias": dy.sum(axis=0)}
    dbias = np.zeros(ROWS if form == "n_grouped" else (len(SPANS), problem.n))
    for g, rows in enumerate(SPANS):
        if form == "k_grouped":
            da[rows], db[rows] = right(0, b[rows]) @ dy[g].T, left(0, a[rows]) @ dy[g]
            dbias[g] = dy[g].sum(axis=0)
        elif form == "n_grouped":
            da[g], db[rows] = dy[:, rows] @ right(1, b[rows]), dy[:, rows].T @ left(1, a[g], True)
            dbias[rows] = dy[:, rows].sum(axis=0)
        else:
            part = rows if form == "m_grouped" else g
            da[part] = dy[part] @ right(0, b[g], True).T
            db[g] = left(1, a[part], form == "batched").T @ dy[part]
            dbias[g] = dy[part].sum(axis=0)
    return {"a": da, "b": db, "bias": dbias}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.cpu_every(2)
def test_product_gradients(backend, rng, form):
    pairs = [
        (DifferentiableSide("blockwise"), DifferentiableSide("blockwise")),
        (Side(None, BF16), DifferentiableSide("nvfp4")),
        (DifferentiableSide("rowwise"), Side(None, BF16)),
    ]
    for a_side, b_side in backend.sample(pairs, 1, rng):
        problem = Problem(form, a_side, b_side, len(SIZES), ROWS, 136, 72)
        a, b, bias = problem.make_inputs(rng, SIZES)
        y = np.add(*problem.expected(a, b, bias, SIZES))
        dy = np.where(y == 0, np.nan, inputs.normal(rng, y.shape))  # only dead results are 0

        def product(sizes, a, b, bias, problem=problem):
            operands, sizes = problem.operands(a, b, sizes), sizes if problem.ragged else None
            return scaled_grouped_mm(*operands, sizes, bias=bias, out_dtype=F32)

        arrays = {"a": a, "b": b, "bias": bias}
        actual = backend.run(with_gradients(product), arrays, dy, SIZES, launches=["product"])
        training.assert_dtypes_follow(actual, arrays)
        expected = product_gradients(problem, a, b, dy.astype(F64)) | {"y": y}
        training.assert_step_within(actual, expected, 3e-3)


def test_other_quantized_operands_are_constants(backend, rng):
    x, dy = inputs.normal(rng, (ROWS, 64)), inputs.normal(rng, (ROWS, 48))
    w, value = inputs.stored_weights(rng, len(SIZES), 64, 48, "mxfp4")
    step = with_gradients(lambda w, sizes, x: scaled_grouped_mm(x, w, sizes, out_dtype=F32))
    expected = training.expected_dense({"x": x, "w": value}, dy, SPANS)
    training.assert_step_close(backend.run(step, {"x": x}, dy, w, SIZES), expected, SPANS)


X, W = np.ones((8, 32), F32), np.ones((2, 32, 16), F32)


@pytest.mark.parametrize(
    "use",
    [lambda q: q.dequantize(), lambda q: scaled_grouped_mm(q, W, [3, 5], out_dtype=F32)],
    ids=["dequantize", "product"],
)
def test_differentiating_without_the_flag_names_the_remedies(use):
    with pytest.raises(TypeError) as refusal:
        jax.eval_shape(jax.grad(lambda x: use(quantize(x)).sum()), X)
    for remedy in ("differentiable=True", "stop_gradient", "grouped_dense"):
        assert remedy in str(refusal.value)


def test_stop_gradient_and_quantize_weights_give_constants(cpu):
    def loss(w):
        stopped = quantize(jax.lax.stop_gradient(w)).dequantize()
        return (w * (stopped + quantize_weights(w)[0].dequantize())).sum()

    assert (cpu.run(jax.grad(loss), W) == 2).all()


@pytest.mark.parametrize("part", ["data", "scale", "group_scale"])
@pytest.mark.parametrize(
    "use",
    [lambda q: q.dequantize(), lambda q: scaled_grouped_mm(X, q.mT, [3, 5], out_dtype=F32)],
    ids=["dequantize", "product"],
)
def test_the_parts_of_a_quantized_have_no_gradient(part, use):
    parts = {
        "data": np.ones((2, 16, 32), E4M3),
        "scale": np.ones((2, 1, 1), F32),
        "group_scale": np.ones(2, F32),
    }

    def loss(value):
        return use(Quantized(**parts | {part: value}, block=(128, 128))).sum()

    with pytest.raises(TypeError, match="Quantized"):
        jax.eval_shape(jax.grad(loss), parts[part])


@pytest.mark.parametrize("part", ["data", "scale", "group_scale"])
@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"]
)
def test_arithmetic_on_the_parts_does_not_lose_the_gradient(cpu, part, transform):
    def loss(w, use):
        q = quantize(w, "nvfp4", differentiable=True)
        stored = getattr(q, part).astype(F32).sum()
        return q.dequantize().sum() + use(stored), stored

    def gradient(use):
        return jax.grad(transform(lambda w: loss(w, use)), has_aux=True)(W)

    with pytest.raises(TypeError, match="dequantize"):
        gradient(lambda stored: stored)
    for use in (jax.lax.stop_gradient, lambda stored: 0):
        dw, logged = gradient(use)
        assert (dw == 1).all()
        assert logged == getattr(quantize(W, "nvfp4"), part).astype(F32).sum()
