"""Test data, made in NumPy since every eager JAX operation costs a compilation."""

import numpy as np
import oracle
from oracle import BF16, E4M3, E8M0, F32, F64

from jax_sgmm import Quantized


def normal(rng, shape, dtype=F32, scale=1.0):
    return (rng.standard_normal(shape, F32) * np.float32(scale)).astype(dtype)


def integers(rng, shape, dtype=F32, largest=8):
    """Values that `blockwise` and `mxfp8` hold exactly, so that results must match bit for bit."""
    return rng.integers(-largest, largest + 1, shape).astype(dtype)


def varied(rng, shape, dtype=F32, octaves=2.0):
    """Normal values whose size differs between rows and blocks, so a misplaced scale shows."""
    *stack, rows, columns = shape
    per_block = rng.uniform(-1, 1, (*stack, -(-rows // 16), -(-columns // 16)))
    per_square = rng.uniform(-1, 1, (*stack, -(-rows // 128), -(-columns // 128)))
    exponent = oracle.expand(
        per_block + oracle.expand(per_square, (8, 8), per_block.shape), (16, 16), shape
    )
    exponent += rng.uniform(-1, 1, (*stack, rows, 1))
    return (normal(rng, shape) * np.exp2(exponent.astype(F32) * (octaves / 2))).astype(dtype)


def paired_signs(rng, groups, rows, columns):
    """Two entries of 1 or -1 in each column, so that sums stay small enough for FP8."""
    w = np.zeros((groups, rows, columns), F32)
    for _ in range(2):
        row = rng.integers(rows, size=(groups, 1, columns))
        np.put_along_axis(w, row, rng.choice([-1, 1], row.shape), axis=1)
    return w


def device_sizes(*sizes):
    """Sizes to pass through `jit`, where they become device values that nothing may check."""
    return np.array(sizes, np.int32)


def random_sizes(rng, groups, total):
    """Uneven sizes that add up to `total`; about a fifth of the groups are empty."""
    popularity = rng.exponential(size=groups) * (rng.random(groups) > 0.2)
    popularity[rng.integers(groups)] += 0.1
    return rng.multinomial(total, popularity / popularity.sum()).astype(np.int32)


def live_rows(spans, rows):
    live = np.zeros(rows, bool)
    for span in spans:
        live[span] = True
    return live


def poisoned(matrix, spans, garbage=np.nan):
    """A copy with garbage in the rows of no group."""
    matrix = matrix.copy()
    matrix[~live_rows(spans, len(matrix))] = garbage
    return matrix


def _stored_scale(rng, shape, dtype):
    exponent = rng.uniform(-2, 2, shape) - (0 if dtype == E4M3 else 4)
    return np.exp2(np.rint(exponent) if dtype == E8M0 else exponent).astype(dtype)


def stored(rng, shape, element, block, scale_dtype=F32, group_shape=None):
    """A `Quantized` as a checkpoint would hold it, with arbitrary scales, and its value."""
    data = oracle.saturate(normal(rng, shape, scale=2), element).astype(element)
    value, scale, group_scale = data.astype(F64), None, None
    if block is not None:
        counts = (-(-shape[-2] // block[0]), -(-shape[-1] // (block[1] or shape[-1])))
        scale = _stored_scale(rng, (*shape[:-2], *counts), scale_dtype)
        value *= oracle.expand(scale.astype(F64), block, shape)
    if group_shape is not None:
        group_scale = rng.uniform(0.03, 0.12, group_shape).astype(F32)
        value *= group_scale.reshape(group_shape + (1,) * (len(shape) - len(group_shape)))
    return Quantized(data, scale, block=block, group_scale=group_scale), value


def stored_weights(rng, groups, k, n, recipe):
    """A `[G, K, N]` right operand in a recipe's format, "int4" or "int4/128", and its value."""
    if recipe.startswith("int4"):
        block = 1, int(recipe.partition("/")[2] or 32)
        weights, value = stored(rng, (groups, n, k), oracle.INT4, block, BF16)
        return weights.mT, value.mT
    form = oracle.value_format(recipe, stack=True)
    group_shape = (groups,) if recipe in ("tensorwise", "nvfp4") else None
    scale_dtype = oracle.SCALE_DTYPE.get(recipe)
    weights, value = stored(rng, (groups, n, k), form.element, form.block, scale_dtype, group_shape)
    return weights.mT, value.mT
