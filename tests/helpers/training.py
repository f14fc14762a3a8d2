"""A training function's result and gradients, by name, beside the oracle's."""

import inputs
import jax
import numpy as np
import oracle
from checks import assert_groups_close, assert_within
from oracle import F32

from jax_sgmm import grouped_dense, moe_layer, quantize_weights, ragged_dot

# With quantization between two products, an error of 3e-4 in the first rounds a few of its
# results the other way, each by a whole step of an element.
REQUANTIZED_BOUND = 3e-2


def with_gradients(function):
    """Turn `function(*rest, **arrays)` into `(arrays, dy, *rest) -> {"y": ..., name: gradient}`."""

    def step(arrays, dy, *rest):
        y, backward = jax.vjp(lambda arrays: function(*rest, **arrays), arrays)
        return {"y": y, **backward(dy)[0]}

    return step


def ragged_dot_step(recipe="blockwise", **options):
    def product(sizes, offset=None, *, x, w):
        return ragged_dot(x, w, sizes, group_offset=offset, recipe=recipe, **options)

    return with_gradients(product)


def dense_step(recipe="blockwise", **options):
    def layer(sizes, offset=None, *, x, w, bias=None):
        return grouped_dense(x, w, sizes, bias=bias, group_offset=offset, recipe=recipe, **options)

    return with_gradients(layer)


def layer_step(**options):
    return with_gradients(lambda ids, **arrays: moe_layer(expert_ids=ids, **arrays, **options))


def two_copies_step(transposed=False, **options):
    """`layer_step` with `w_quantized`, so that dgrad has its own copy of each weight."""

    def layer(ids, **arrays):
        weights = jax.lax.stop_gradient((arrays["w_in"], arrays["w_out"]))
        pairs = tuple(
            quantize_weights(w, options["recipe"], transposed=transposed) for w in weights
        )
        return moe_layer(
            expert_ids=ids, w_quantized=pairs, transposed=transposed, **arrays, **options
        )

    return with_gradients(layer)


def expected_layer(arrays, dy, ids, **options):
    return expected_from(oracle.layer(expert_ids=ids, **arrays, **options), dy)


def expected_from(result_and_backward, dy):
    y, backward = result_and_backward
    return {"y": y, **backward(dy)}


def expected_dense(arrays, dy, spans, **options):
    return expected_from(oracle.dense(spans=spans, **arrays, **options), dy)


def dense_inputs(rng, spans, rows, k, n, dtypes=(F32, F32), bias=False):
    """Arrays by name and `dy`, with NaN in their dead rows."""
    x, dy = (inputs.poisoned(inputs.varied(rng, (rows, c), dtypes[0]), spans) for c in (k, n))
    arrays = {"x": x, "w": inputs.varied(rng, (len(spans), k, n), dtypes[1])}
    if bias:
        arrays["bias"] = inputs.normal(rng, (len(spans), n), dtypes[1], scale=4)
    return arrays, dy


def mlp_weights(rng, groups, hidden, inner, dtype=F32, gated=True, bias=True):
    width = 2 * inner if gated else inner
    weights = {
        "w_in": inputs.normal(rng, (groups, hidden, width), dtype, hidden**-0.5),
        "w_out": inputs.normal(rng, (groups, inner, hidden), dtype, inner**-0.5),
    }
    if bias:
        weights["b_in"] = inputs.normal(rng, (groups, width), dtype, 0.3)
        weights["b_out"] = inputs.normal(rng, (groups, hidden), dtype, 0.3)
    return weights


def layer_inputs(rng, tokens, choices, experts, hidden, inner, dtype=F32, **options):
    """Arrays by name, `dy` and ids. Gates are powers of two, which commute with a rounding."""
    x, dy = (inputs.normal(rng, (tokens, hidden), dtype) for _ in range(2))
    gates = rng.choice(np.array([-0.5, 0.25, 0.5, 1], F32), (tokens, choices))
    ids = rng.integers(-1, experts, (tokens, choices), np.int32)
    weights = mlp_weights(rng, experts, hidden, inner, dtype, **options)
    return {"x": x, "gates": gates, **weights}, dy, ids


def split_halves(arrays):
    """The same layer, with its first weight and bias as `(gate, up)`."""
    names = arrays.keys() & {"w_in", "b_in"}
    return arrays | {name: tuple(np.split(arrays[name], 2, axis=-1)) for name in names}


def join_halves(results):
    pairs = {name: pair for name, pair in results.items() if isinstance(pair, tuple)}
    return results | {name: np.concatenate(pair, axis=-1) for name, pair in pairs.items()}


def assert_step_close(actual, expected, spans, bound=None):
    """Compare group by group, by default at the tolerance of one product."""
    for name, value in actual.items():
        rows = spans if name in ("x", "y") else None
        assert_groups_close(value, expected[name], rows, bound, name)


def assert_step_within(actual, expected, bound):
    for name, value in actual.items():
        assert_within(value, expected[name], bound, name)


def assert_dtypes_follow(actual, arrays):
    assert {name: actual[name].dtype for name in arrays} == {n: a.dtype for n, a in arrays.items()}
