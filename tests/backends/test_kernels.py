"""The choice of kernel, the handlers' own checks, the fallback and `python -m jax_sgmm`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from oracle import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32
from programs import run_python

import jax_sgmm
from jax_sgmm import __main__ as self_check
from jax_sgmm._src import backends
from jax_sgmm._src.backends import cuda
from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm._src.backends.cuda.conversions import Conversion
from jax_sgmm._src.core.formats import ELEMENTS, Format
from jax_sgmm._src.core.operands import Layout, Operand

needs_extension = pytest.mark.skipif(ffi.kernels is None, reason="needs the CUDA extension")


def stack(dtype, scale_dtype=None, block=None, layout=Layout.K_MAJOR):
    scale = block and ShapeDtypeStruct(
        (1, -(-256 // block[0]), 128 // (block[1] or 128)), scale_dtype
    )
    fmt = Format(dtype, block, scale_dtype) if dtype in ELEMENTS else None
    return Operand(ShapeDtypeStruct((1, 256, 128), dtype), scale, None, fmt, layout)


TOKENS, WEIGHTS = stack(E4M3, F32, (1, 128)), stack(E4M3, F32, (128, 128))
MXFP8, MXFP4, NVFP4 = (
    stack(E4M3, E8M0, (1, 32)),
    stack(E2M1, E8M0, (1, 32)),
    stack(E2M1, E4M3, (1, 16)),
)
ON_HOPPER = [
    (TOKENS, WEIGHTS, "hopper_fp8"),
    (TOKENS, stack(E5M2, BF16, (1, 128)), "hopper_fp8"),
    (stack(E5M2, F32, (1, None)), stack(E4M3), "hopper_fp8"),
    (stack(E4M3), WEIGHTS, "hopper_fp8"),
    (stack(BF16), stack(BF16), "hopper_16bit"),
    (stack(F16), stack(F16), "hopper_16bit"),
    (stack(BF16), stack(E4M3, F32, (1, None)), "hopper_16bit"),
    (MXFP8, stack(BF16), "hopper_16bit"),
    (MXFP8, MXFP8, "hopper_upcast"),
    (stack(BF16), MXFP4, "hopper_upcast"),
    (NVFP4, NVFP4, "hopper_upcast"),
    (stack(F32), stack(F32), "portable"),
    (stack(BF16), stack(F16), "portable"),
    (stack(BF16), WEIGHTS, "portable"),
    (TOKENS, MXFP4, "portable"),
]


def plan(capability, a, b, kernel=None):
    return cuda.plan_gemm(a, b, m_grouped=True, capability=capability, kernel=kernel)


def kernel_for(capability, a, b):
    return plan(capability, a, b).kernel


@needs_extension
def test_operands_are_converted_only_for_a_kernel_that_needs_it():
    assert plan(90, MXFP8, MXFP4).conversions == (Conversion.UPCAST, Conversion.KEEP)
    assert plan(100, MXFP8, MXFP4).conversions == (Conversion.KEEP, Conversion.KEEP)


@needs_extension
def test_a_kernel_can_be_named():
    assert plan(90, MXFP8, MXFP8, "hopper_16bit").conversions == (Conversion.UPCAST,) * 2
    assert plan(90, TOKENS, WEIGHTS, "portable").kernel == "portable"
    for capability, name in ((80, "hopper_fp8"), (90, "hopper_16bit"), (90, "fastest")):
        with pytest.raises(ValueError, match=f"kernel '{name}' cannot multiply"):
            plan(capability, TOKENS, WEIGHTS, name)


@needs_extension
@pytest.mark.parametrize("capability", ["8.0", "9.0", "10.0", None])
def test_lowering_needs_no_gpu(monkeypatch, capability):
    """Only Hopper upcasts MX tokens first, and a plan for it serves a GPU that is not known."""
    monkeypatch.setattr(ffi, "_local_gpus", lambda: [Gpu(capability)] if capability else [])
    monkeypatch.setattr(ffi.kernels, "driver_version", lambda: 13000)
    jax.clear_caches()
    x, w = np.ones((300, 128), F32), np.ones((2, 128, 8), F32)
    product = jax.jit(lambda x, w: jax_sgmm.ragged_dot(x, w, [2, 5], recipe="mxfp8"))
    text = product.trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    assert "jax_sgmm_product_v1" in text
    assert ("300x128xbf16" in text) == (capability in ("9.0", None))


@needs_extension
def test_hopper_code_is_chosen_on_9_0_only():
    for a, b, on_hopper in ON_HOPPER:
        for capability in (80, 86, 87, 89, 90, 91, 100, 103, 110, 120, 121, 130):
            expected = on_hopper if capability == 90 else "portable"
            assert kernel_for(capability, a, b) == expected
    with pytest.raises(ValueError, match=r"8\.0 or later"):
        kernel_for(75, TOKENS, WEIGHTS)


@needs_extension
def test_few_rows_take_a_decode_kernel():
    def tokens(operand):
        return jax.tree.map(lambda x: x.update(shape=(1, 32, x.shape[2])), operand)

    assert kernel_for(90, tokens(TOKENS), WEIGHTS) == "hopper_fp8_decode"
    assert kernel_for(90, tokens(stack(BF16)), NVFP4) == "hopper_fp4_decode"


@needs_extension
def test_other_dtypes_are_refused_by_name():
    with pytest.raises(ValueError, match="float8_e4m3fnuz"):
        kernel_for(90, stack(np.dtype(jnp.float8_e4m3fnuz)), stack(BF16))


class Gpu:
    device_kind = "Some GPU"

    def __init__(self, compute_capability):
        self.compute_capability = compute_capability


@needs_extension
@pytest.mark.parametrize(
    ("capability", "driver", "dtype", "reason"),
    [
        ("8.0", 13000, F32, None),
        ("12.0", 14010, BF16, None),
        ("7.5", 13000, F32, "compute capability 7.5"),
        ("9.0", 12080, F32, "driver is too old"),
        ("9.0", 13000, np.dtype(np.float64), "float64"),
    ],
)
def test_a_fallback_gives_its_reason(monkeypatch, capability, driver, dtype, reason):
    monkeypatch.setattr(ffi, "_local_gpus", lambda: [Gpu(capability)])
    monkeypatch.setattr(ffi.kernels, "driver_version", lambda: driver)
    warns = pytest.warns(jax_sgmm.FallbackWarning, match=reason)
    with warns if reason else contextlib.nullcontext():
        assert backends.select("cuda", [dtype]) is (backends.xla if reason else cuda)
    assert backends.select("cpu", [dtype]) is backends.xla


def test_a_gpu_without_the_extension_warns_and_is_right(gpu, monkeypatch):
    monkeypatch.setattr(ffi, "kernels", None)
    x, w = np.ones((9, 130), F32), np.full((2, 130, 7), 3, F32)
    with pytest.warns(jax_sgmm.FallbackWarning, match="extension"):
        y = gpu.run(lambda x, w: jax_sgmm.ragged_dot(x, w, [2, 5]), x, w)
    np.testing.assert_array_equal(y[:, 0], [390] * 7 + [0] * 2)


def gemm_call(**changes):
    parts = {
        "a": np.ones((1, 8, 16), BF16),
        "b": np.ones((2, 8, 16), BF16),
        "bounds": np.array([[0, 3], [3, 8]], np.int32),
        "out": ShapeDtypeStruct((8, 8), F32),
        "scratch": ShapeDtypeStruct((1,), np.int32),
        "ragged": "rows",
        "a_layout": "K_LAST",
        "b_layout": "K_LAST",
    } | dict.fromkeys(("fast_accum", "full_precision", "define_dead", "portable"), False)
    parts |= changes

    def of_kind(*kinds):
        return {name: part for name, part in parts.items() if isinstance(part, kinds)}

    results = ffi.call(
        ffi.GEMM, of_kind(np.ndarray), of_kind(ShapeDtypeStruct), **of_kind(str, bool)
    )
    return np.asarray(results["out"])


def test_a_handler_answers_a_bad_call_with_an_error(gpu):
    bad_calls = [
        ({"b": np.ones((3, 8, 16), BF16)}, "one matrix for each group"),
        ({"b": np.ones((2, 8, 32), BF16)}, "equally long"),
        ({"a": np.ones((1, 8, 12), BF16)}, "multiple of 8"),
        ({"a": np.ones((1, 8, 16), np.int8)}, "'a' has the unsupported dtype S8"),
        ({"out": ShapeDtypeStruct((7, 8), F32)}, "buffer 'out'"),
        ({"bias": np.ones((2, 5), F32)}, "buffer 'bias'"),
        ({"baias": np.ones((2, 8), F32)}, "'baias' has no meaning"),
        ({"bounds": None}, "'bounds' is missing"),
        ({"ragged": "columns"}, "'ragged' has an unknown value"),
    ]
    for changes, message in bad_calls:
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            gemm_call(**changes)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"attribute '\w+' is missing"):
        x, result = jnp.ones((1, 8, 16)), ShapeDtypeStruct((1, 8, 16), F32)
        jax.block_until_ready(ffi.call(ffi.QUANTIZE, {"x": x}, {"plain": result}))
    np.testing.assert_array_equal(gemm_call(), 16)


@pytest.mark.parametrize("portable", [False, True])
def test_kernels_clamp_the_bounds_that_they_are_given(gpu, portable):
    bounds = np.array([[-(2**31), 3], [3, 2**31 - 1]], np.int32)
    np.testing.assert_array_equal(gemm_call(bounds=bounds, portable=portable), 16)


def test_the_self_check_passes():
    run_python("-m", "jax_sgmm", JAX_NUM_CPU_DEVICES="1")


def test_the_self_check_exits_with_an_error_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "RECIPES", {})
    monkeypatch.setattr(self_check, "ragged_dot", lambda x, w, *_, **__: x @ w[0])
    with pytest.raises(SystemExit, match="FAILED"):
        self_check.main()
    assert f"jax {jax.__version__}" in capsys.readouterr().out
