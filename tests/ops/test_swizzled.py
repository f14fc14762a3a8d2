"""The scales that Blackwell's GEMMs read: their layout, and the passes that write them."""

import functools
import itertools

import inputs
import jax
import numpy as np
import oracle
import pytest
import training
from checks import assert_equal
from harness import activated
from inputs import device_sizes
from oracle import BF16, E4M3, E8M0, F32

from jax_sgmm import moe_mlp
from jax_sgmm._src import ops
from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core import groups, swizzle
from jax_sgmm._src.core.activations import ACTIVATIONS
from jax_sgmm._src.core.recipes import RECIPES
from jax_sgmm._src.core.specs import DispatchInputs, QuantizeInputs, QuantizeSpec

SIZES, ROWS = device_sizes(0, 5, 0, 128, 275), 420
SWIZZLED_RECIPES = ("blockwise", "mxfp8", "mxfp4", "nvfp4")


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.cpu), "blackwell"])
def writer(request):
    with activated(request.param) as active:
        yield active


def offsets(rows, blocks):
    """Where each scale of a matrix lies, by NVIDIA's description of the 128x4 layout."""
    row, block = np.ogrid[:rows, :blocks]
    atom = row // 128 * -(-blocks // 4) + block // 4
    return atom * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def spec_of(recipe, **options):
    formats = RECIPES[recipe]
    return QuantizeSpec(formats.forward.a, formats.wgrad.a, zero_padding=False, **options)


@pytest.mark.skipif(
    not hasattr(cuda.ffi.kernels, "cutlass_scale_offset"), reason="needs SGMM_BLACKWELL"
)
@pytest.mark.parametrize("block", [16, 32])
@pytest.mark.parametrize(("rows", "k"), [(1, 32), (128, 128), (300, 416)])
def test_the_layout_is_that_of_cutlass(rows, k, block):
    of_cutlass = functools.partial(cuda.ffi.kernels.cutlass_scale_offset, rows, k, block)
    expected = np.vectorize(of_cutlass)(*np.ogrid[:rows, :k])
    assert_equal(np.repeat(offsets(rows, k // block), block, axis=1), expected)


def assert_is_quantized(data, scale, values, recipe):
    expected = oracle.quantize_group(values.astype(F32), oracle.value_format(recipe))
    assert_equal(data, expected.data, "data")
    repeats = 4 if recipe == "blockwise" else 1
    expected_scale = np.repeat(expected.scale, repeats, axis=1)
    assert_equal(scale[:, : expected_scale.shape[1]], expected_scale, "scale")
    assert np.isfinite(scale.astype(F32)).all(), "the padding is multiplied too"


@pytest.mark.parametrize("recipe", SWIZZLED_RECIPES)
@pytest.mark.parametrize("cols", [272, 128, 48])
@pytest.mark.cpu_every(11)
def test_the_quantizer(writer, rng, recipe, cols):
    spans = oracle.group_rows(SIZES, ROWS)
    x = inputs.poisoned(inputs.varied(rng, (ROWS, cols), BF16, octaves=6), spans)

    def run(x, sizes):
        ragged = QuantizeInputs(x, bounds=groups.bounds_of(sizes, ROWS))
        return ops.quantize_forms(ragged, spec_of(recipe, swizzled=True))

    # Unused tiles stay unwritten, so only one run's results are read.
    with writer.launching("quantize_swizzled"):
        rowwise, columnwise, *_ = jax.device_get(jax.jit(run)(x, SIZES))
    assert rowwise.scale.dtype == (E4M3 if recipe == "nvfp4" else E8M0)
    of_columns = columnwise.scale.ravel()[offsets(cols, 4 * columnwise.scale.shape[1])]
    for group, span in enumerate(spans):
        if span.start == span.stop:
            continue
        tile, size = span.start // 128 + group, span.stop - span.start
        of_rows = rowwise.scale[tile:].ravel()[offsets(size, 4 * rowwise.scale.shape[1])]
        assert_is_quantized(rowwise.data[span], of_rows, x[span], recipe)
        padded = np.pad(x[span], ((0, -size % 128), (0, 0))).T
        ks = np.arange(padded.shape[1]) + 128 * tile
        found = columnwise.data[:, ks], of_columns[:, ks[::32] // 32]
        assert_is_quantized(*found, padded, oracle.backward_recipe(recipe))


@pytest.mark.parametrize("recipe", SWIZZLED_RECIPES)
@pytest.mark.parametrize("writer", ["blackwell"], indirect=True)
def test_fusions_give_the_bits_of_the_other_quantizer(writer, rng, recipe):
    x, dy = (inputs.varied(rng, (ROWS, cols), BF16) for cols in (288, 144))
    x[7, 3], x[9, 200] = np.nan, np.inf
    ids, weights = rng.integers(-1, 4, (ROWS, 1), np.int32), rng.random((ROWS, 1), F32)
    fusions = [("gelu", None), ("swiglu", None), ("swiglu", dy), ("gelu", x), (None, None)]

    def run(x, ids, weights):
        routes, bounds = ops.sort_by_expert(ids, 4)
        results = []
        for (name, dy), is_swizzled in itertools.product(fusions, (False, True)):
            spec = spec_of(recipe, activation=ACTIVATIONS.get(name), dbias=True)
            spec = spec._replace(swizzled=is_swizzled)
            if name is None:
                result = ops.dispatch(DispatchInputs(x, routes, bounds, weights), spec)
            else:
                result = ops.quantize_forms(QuantizeInputs(x, dy=dy, bounds=bounds), spec)
            results.append(result if is_swizzled else swizzle.swizzled_result(result, spec, bounds))
        return results, bounds

    results, bounds = jax.device_get(jax.jit(run)(x, ids, weights))
    tiles = [
        start // 128 + g + np.arange(-(-(end - start) // 128))
        for g, (start, end) in enumerate(bounds)
    ]

    def live(result):
        rowwise, columnwise = result[:2]
        blocks, cols = 4 * rowwise.scale.shape[1], len(columnwise.data)
        for (start, end), used in zip(bounds, tiles, strict=True):
            yield rowwise.data[start:end]
            of_rows = rowwise.scale[used].ravel()[offsets(end - start, blocks)]
            yield of_rows[:, : -(-cols // min(oracle.BLOCK_WIDTH[recipe], 32))]
            yield columnwise.data.reshape(cols, -1, 128)[:, used]
            yield columnwise.scale[:, used].ravel()[offsets(cols, 4 * len(used))]
        yield result.dbias

    for expected, actual in zip(results[::2], results[1::2], strict=True):
        jax.tree.map(assert_equal, list(live(actual)), list(live(expected)))


@pytest.mark.skipif(cuda.ffi.kernels is None, reason="needs the CUDA extension")
@pytest.mark.parametrize("recipe", ["blockwise", "nvfp4"])
@pytest.mark.cpu_every(2)
def test_a_plan_for_blackwell_gives_the_same_bits_on_a_cpu(cpu, rng, recipe, caplog):
    x, dy = (inputs.normal(rng, (140, 32), BF16) for _ in range(2))
    arrays = {"x": x, **training.mlp_weights(rng, 2, 32, 32, BF16, bias=False)}

    def run():
        layer = functools.partial(moe_mlp, recipe=recipe)
        step = training.with_gradients(lambda sizes, **arrays: layer(group_sizes=sizes, **arrays))
        return cpu.run(step, arrays, dy, device_sizes(5, 130))

    with cuda.using_capability(100), caplog.at_level("DEBUG", "jax_sgmm"):
        actual = run()
    assert "rowwise, columnwise, swizzled" in caplog.text
    jax.tree.map(assert_equal, actual, run())
