"""The passes that quantize a layer's sorted rows, whose kernels leave dead rows unwritten."""

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import BF16, F16, F32

from jax_sgmm._src import ops
from jax_sgmm._src.core import tiles
from jax_sgmm._src.core.activations import find_activation
from jax_sgmm._src.core.dequantization import dequantize
from jax_sgmm._src.core.recipes import (
    PER_ROW,
    TENSORWISE,
    TENSORWISE_E5M2,
    UPCAST_BLOCKWISE,
    UPCAST_MXFP8,
)
from jax_sgmm._src.core.specs import QuantizeInputs, QuantizeSpec
from jax_sgmm._src.layers import rows as passes
from jax_sgmm._src.layers.rows import Forms, Groups

FORMATS = {
    PER_ROW: oracle.value_format("rowwise"),
    TENSORWISE: oracle.value_format("tensorwise"),
    TENSORWISE_E5M2: oracle.gradient_format("tensorwise"),
    UPCAST_MXFP8: oracle.value_format("mxfp8"),
    UPCAST_BLOCKWISE: oracle.value_format("blockwise"),
}
PAIRS = [
    *((fmt, fmt) for fmt in FORMATS if fmt != UPCAST_BLOCKWISE),
    *((fmt, None) for fmt in FORMATS),
    (None, PER_ROW),
    (PER_ROW, TENSORWISE_E5M2),
    (TENSORWISE, UPCAST_MXFP8),
    (UPCAST_BLOCKWISE, UPCAST_MXFP8),
]
EXPERTS = 5


def values_of(rows, bounds, count):
    """The rowwise and the columnwise result as matrices, with zeros in dead rows."""
    rowwise, columnwise = rows.rowwise, rows.columnwise
    return (
        rowwise and tiles.zero_dead_rows(dequantize(rowwise), bounds),
        columnwise and tiles.from_tiles(dequantize(columnwise, F32, bounds), bounds, count),
    )


@pytest.mark.cpu_every(4)
@pytest.mark.parametrize("source", ["tokens", "rows", "activation"])
@pytest.mark.parametrize(("width", "dtype"), [(136, F32), (400, F16), (2320, BF16)], ids=str)
def test_each_format_is_exact(platform, rng, source, width, dtype):
    """Groups have one, several or no tiles, and the rows that no id names hold NaN."""
    ids = rng.choice([-1, 0, 2, 3], (230, 3), p=[0.1, 0.6, 0.02, 0.28]).astype(np.int32)
    tokens = np.concatenate([np.nonzero(ids == expert)[0] for expert in range(EXPERTS)])
    spans = oracle.group_rows(np.bincount(ids[ids >= 0], minlength=EXPERTS), ids.size)
    activation = "reglu" if source == "activation" else None
    x = inputs.varied(rng, (len(ids), width * (2 if activation else 1)), dtype, octaves=1)
    x[(ids < 0).all(axis=1)] = np.nan
    sorted_rows = np.full((ids.size, x.shape[1]), np.nan, dtype)
    sorted_rows[: len(tokens)] = x[tokens]
    pairs = platform.sample(PAIRS, 2, rng)

    def run(x, sorted_rows, ids):
        routes, bounds = ops.sort_by_expert(ids, EXPERTS)
        groups, results = Groups(bounds, bounds, routes), []
        for pair in pairs:
            forms = Forms(QuantizeSpec(*pair, find_activation(activation), zero_padding=False))
            if source == "tokens":
                rows = passes.dispatched(x, forms, groups)
            else:
                rows = passes.quantized((sorted_rows,), forms, groups)
            results.append(values_of(rows, bounds, ids.size))
        return results

    exact = oracle.rounded(oracle.activate(activation, sorted_rows), dtype)
    for pair, results in zip(pairs, platform.run(run, x, sorted_rows, ids), strict=True):
        for axis, fmt, actual in zip((1, 0), pair, results, strict=True):
            for span in spans if fmt else ():
                expected = oracle.seen_along(axis, exact[span], FORMATS[fmt])
                np.testing.assert_allclose(actual[span], expected, rtol=3e-7, err_msg=str(pair))


def test_a_group_of_more_tiles_than_run_at_once_beside_small_ones(gpu, rng):
    sizes = inputs.device_sizes(300, 128 * 600, 0, 40)
    spans, spec = oracle.group_rows(sizes, sizes.sum()), QuantizeSpec(TENSORWISE, PER_ROW)
    bounds = np.array([[span.start, span.stop] for span in spans], np.int32)
    x, forms = inputs.varied(rng, (sizes.sum(), 16), BF16), Forms(spec._replace(zero_padding=False))

    def run(x, bounds):
        return values_of(passes.quantized((x,), forms, Groups(bounds, bounds)), bounds, len(x))

    for axis, fmt, actual in zip((1, 0), spec[:2], gpu.run(run, x, bounds), strict=True):
        for span in spans:
            expected = oracle.seen_along(axis, x[span], FORMATS[fmt])
            np.testing.assert_allclose(actual[span], expected, rtol=3e-7)


@pytest.mark.parametrize(
    ("fmt", "block"), [(UPCAST_MXFP8, 32), (UPCAST_BLOCKWISE, 128)], ids=["mxfp8", "blockwise"]
)
def test_upcast_rows_keep_nan_and_stay_finite(platform, fmt, block):
    x = np.ones((1, 32, 256), F32)
    x[0, 1, 3], x[0, 2, 40] = np.inf, np.finfo(F32).max
    spec = QuantizeSpec(fmt)
    rows = platform.run(lambda x: ops.quantize(QuantizeInputs(x), spec).rowwise.data[0], x)
    assert np.isnan(rows[1, :block]).all() and np.isnan(rows).sum() == block
    assert rows[2, 40] == jnp.finfo(BF16).max


@pytest.mark.parametrize("fmt", [UPCAST_MXFP8, UPCAST_BLOCKWISE], ids=["mxfp8", "blockwise"])
def test_upcast_rows_round_every_bfloat16_value(gpu, rng, fmt):
    """Each row has 128 neighbouring values, and every 32nd is replaced by up to 2^20 times more."""
    x = np.tile(np.arange(0x7F00, dtype=np.uint16).reshape(-1, 128), (8, 1))
    x[:, ::32] = np.minimum(x[:, -1:] + rng.integers(0, 20 * 128, (len(x), 1)), 0x7EFF)
    x = (x | rng.integers(0, 2, x.shape, np.uint16) << 15).view(BF16)
    ids, forms = np.zeros((len(x), 1), np.int32), Forms(QuantizeSpec(fmt, zero_padding=False))

    def run(x, ids):
        routes, bounds = ops.sort_by_expert(ids, 1)
        return passes.dispatched(x, forms, Groups(bounds, bounds, routes)).rowwise.data

    expected = oracle.rounded(oracle.seen_along(1, x, FORMATS[fmt]), BF16)
    np.testing.assert_array_equal(gpu.run(run, x, ids).astype(F32), expected.astype(F32))


@pytest.mark.parametrize("fmt", [PER_ROW, TENSORWISE], ids=["rowwise", "tensorwise"])
def test_no_bounds_make_the_quantizer_wait_for_ever(gpu, rng, fmt):
    """Its CTAs wait for each other. After bounds that overlap or are out of order, it is right."""
    x, spec = np.ones((1500, 272), BF16), QuantizeSpec(fmt, fmt, zero_padding=False)
    run = jax.jit(lambda x, bounds: ops.quantize(QuantizeInputs(x, bounds=bounds), spec).rowwise)
    for _ in range(20):
        jax.block_until_ready(run(x, rng.integers(-200, 1700, (3, 2), np.int32)))
    parts = run(x, np.array([[0, 700], [700, 700], [700, 1500]], np.int32))
    np.testing.assert_array_equal(np.asarray(parts.data, F32), 448)
