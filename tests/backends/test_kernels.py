"""The handlers' own checks, the fallback and `python -m jax_sgmm`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from oracle import BF16, E4M3, F32
from programs import run_python

import jax_sgmm
from jax_sgmm import __main__ as self_check
from jax_sgmm._src import backends
from jax_sgmm._src.backends import cuda
from jax_sgmm._src.backends.cuda import ffi

needs_extension = pytest.mark.skipif(ffi.kernels is None, reason="needs the CUDA extension")


@needs_extension
@pytest.mark.parametrize("capability", ["8.0", "9.0", "10.0", None])
def test_lowering_needs_no_gpu(monkeypatch, capability):
    """Only Hopper upcasts MX tokens first, and a plan for it serves a GPU that is not known."""
    monkeypatch.setattr(ffi, "_local_gpus", lambda: [Gpu(capability)] if capability else [])
    monkeypatch.setattr(ffi.kernels, "driver_version", lambda: 13000)
    monkeypatch.setattr(ffi.kernels, "has_code_for", lambda device: True)
    jax.clear_caches()
    x, w = np.ones((300, 128), F32), np.ones((2, 128, 8), F32)
    product = jax.jit(lambda x, w: jax_sgmm.ragged_dot(x, w, [2, 5], recipe="mxfp8"))
    text = product.trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    assert "jax_sgmm_gemm_v2" in text
    assert ("300x128xbf16" in text) == (capability in ("9.0", None))


class Gpu:
    device_kind, local_hardware_id = "Some GPU", 3

    def __init__(self, compute_capability):
        self.compute_capability = compute_capability


@needs_extension
@pytest.mark.parametrize(
    ("capability", "driver", "dtype", "reason"),
    [
        ("8.0", 13000, F32, None),
        ("12.0", 14010, BF16, None),
        ("7.5", 13000, F32, "compute capability 7.5"),
        ("8.7", 13000, F32, "no code that loads on Some GPU.*CUDAARCHS=87"),
        ("9.0", 12080, F32, "driver is too old"),
        ("9.0", 13000, np.dtype(np.float64), "float64"),
    ],
)
def test_a_fallback_gives_its_reason(monkeypatch, capability, driver, dtype, reason):
    monkeypatch.setattr(ffi, "_local_gpus", lambda: [Gpu(capability)])
    monkeypatch.setattr(ffi.kernels, "driver_version", lambda: driver)
    monkeypatch.setattr(ffi.kernels, "has_code_for", lambda device: capability != "8.7")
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
        "grouping": "m",
        "kernel": "",
        "a_layout": "K_MAJOR",
        "b_layout": "K_MAJOR",
    } | dict.fromkeys(("fast_accum", "full_precision", "zero_padding"), False)
    parts |= changes

    def of_kind(*kinds):
        return {name: part for name, part in parts.items() if isinstance(part, kinds)}

    attributes = of_kind(str, bool, np.generic)
    results = ffi.call(ffi.GEMM, of_kind(np.ndarray), of_kind(ShapeDtypeStruct), attributes)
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
        ({"grouping": "n"}, "'grouping' has an unknown value"),
    ]
    for changes, message in bad_calls:
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            gemm_call(**changes)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"attribute '\w+' is missing"):
        x, result = jnp.ones((1, 8, 16)), ShapeDtypeStruct((1, 8, 16), F32)
        jax.block_until_ready(ffi.call(ffi.QUANTIZE, {"x": x}, {"plain": result}))
    np.testing.assert_array_equal(gemm_call(), 16)


def test_the_dact_epilogue_refuses_an_upcast_result(gpu):
    """It would write FP8 codes there, and their scales through a null pointer."""
    with pytest.raises(jax.errors.JaxRuntimeError, match="must have the format of 'a'"):
        gemm_call(
            a=np.ones((1, 8, 16), E4M3),
            b=np.ones((2, 128, 16), E4M3),
            x=np.ones((8, 128), BF16),
            router_weights=np.ones(8, F32),
            router_weight_grads=ShapeDtypeStruct((8, 1), F32),
            dx_rowwise=ShapeDtypeStruct((1, 8, 128), BF16),
            dx_rowwise_block=np.int32(128),
            weigh_hidden=False,
            **ffi.activation_attributes(None) | {"family": "relu"},
        )


@pytest.mark.parametrize("kernel", ["", "mma_16bit"])
def test_kernels_clamp_the_bounds_that_they_are_given(gpu, kernel):
    bounds = np.array([[-(2**31), 3], [3, 2**31 - 1]], np.int32)
    np.testing.assert_array_equal(gemm_call(bounds=bounds, kernel=kernel), 16)


def test_the_self_check_passes():
    run_python("-m", "jax_sgmm", JAX_NUM_CPU_DEVICES="1")


def test_the_self_check_exits_with_an_error_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "RECIPES", {})
    monkeypatch.setattr(self_check, "ragged_dot", lambda x, w, *_, **__: x @ w[0])
    with pytest.raises(SystemExit, match="FAILED"):
        self_check.main()
    assert f"jax {jax.__version__}" in capsys.readouterr().out
