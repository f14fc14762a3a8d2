"""The choice of kernel: what serves each pair of formats on each GPU, and when that warns."""

import itertools
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from oracle import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, INT4

from jax_sgmm import SlowPathWarning
from jax_sgmm._src.backends.cuda import Request, choose_kernel, ffi, using_capability
from jax_sgmm._src.backends.cuda.conversions import Conversion
from jax_sgmm._src.backends.cuda.slow_calls import warn_if_slow
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.operands import Layout, Operand

pytestmark = pytest.mark.skipif(ffi.kernels is None, reason="needs the CUDA extension")

FORMATS = {
    "bf16": BF16,
    "f16": F16,
    "f32": F32,
    "1x128": Format(E4M3, (1, 128), F32),
    "128x128": Format(E4M3, (128, 128), F32),
    "e5m2": Format(E5M2, (1, 128), BF16),
    "e8m0": Format(E4M3, (128, 128), E8M0),
    "rowwise": Format(E4M3, (1, None), F32),
    "tensorwise": Format(E4M3),
    "mxfp8": Format(E4M3, (1, 32), E8M0),
    "mxfp4": Format(E2M1, (1, 32), E8M0),
    "nvfp4": Format(E2M1, (1, 16), E4M3),
    "int4": Format(INT4, (1, 32), BF16),
}
DECODE, PREFILL, GROUPS = 64, 4096, 8
COPIES = {Conversion.UPCAST, Conversion.TWO_PLANES, Conversion.THREE_PLANES}


def operand(name, shape, layout=Layout.K_MAJOR):
    fmt = FORMATS.get(name, name)
    if not isinstance(fmt, Format):
        return Operand(ShapeDtypeStruct(shape, fmt), layout=layout)
    (*batch, rows, k), block = shape, fmt.block
    counts = block and (*batch, -(-rows // block[0]), -(-k // (block[1] or k)))
    scale = block and ShapeDtypeStruct(counts, fmt.scale_dtype)
    return Operand(ShapeDtypeStruct(shape, fmt.element), scale, None, fmt, layout)


def plan(a, b, rows=PREFILL, capability=90, kernel=None, k=1024):
    """The plan of an M-grouped GEMM, and its warning or None."""
    pair = operand(a, (rows, k)), operand(b, (GROUPS, 1024, k))
    return plan_and_warning(*pair, Request(True, capability, kernel))


def plan_and_warning(a, b, request):
    found = choose_kernel(a, b, request)
    with warnings.catch_warnings(record=True, action="always", category=SlowPathWarning) as caught:
        warn_if_slow(a, b, request, found)
    return found, str(caught[0].message) if caught else None


def is_tuned(found):
    return found.name != "portable" and all(c.planes == 1 for c in found.conversions)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("rows", [DECODE, PREFILL])
def test_every_pair_takes_a_tuned_kernel_or_warns(capability, rows):
    for a, b in itertools.product(FORMATS, repeat=2):
        found, warning = plan(a, b, rows, capability)
        copies_weights = rows == DECODE and found.conversions[1] in COPIES
        is_slow = not is_tuned(found) or copies_weights or (b, found.name) == ("int4", "mma_upcast")
        assert (warning is not None) == is_slow, (a, b, found)


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_weight_gradient_takes_a_tuned_kernel_or_warns(capability):
    plain = {name: operand(name, (4096, 1024), Layout.MN_MAJOR) for name in ("bf16", "f16", "f32")}
    names = "1x128", "tensorwise", "mxfp8", "nvfp4"
    sides = plain | {name: operand(name, (39, 1024, 128), Layout.TILED) for name in names}
    for a, b in itertools.product(sides, repeat=2):
        found, warning = plan_and_warning(sides[a], sides[b], Request(False, capability))
        assert (warning is None) == is_tuned(found), (a, b, found)
        assert a != b or a == "f32" or warning is None


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
@pytest.mark.parametrize("rows", [DECODE, PREFILL])
def test_ordinary_inputs_never_warn(capability, rows):
    slow = ("f16", "f32") if rows == DECODE else ("f16", "f32", "int4")
    weights = [name for name in FORMATS if name not in slow]
    pairs = [("bf16", name) for name in weights] + [("1x128", "128x128"), ("f16", "f16")]
    pairs += [(name, name) for name in ("rowwise", "tensorwise", "mxfp8", "mxfp4", "nvfp4")]
    pairs += [("f16", name) for name in weights[1:] if rows == DECODE]
    for a, b in pairs:
        found, warning = plan(a, b, rows, capability)
        assert warning is None or (capability == 100 and "SGMM_BLACKWELL" in warning)
        assert capability == 90 or found.name.startswith("mma_") or found.is_cutlass


@pytest.mark.parametrize(
    ("a", "b", "rows", "kernels"),
    [
        ("1x128", "128x128", PREFILL, ("mma_upcast", "mma_fp8", "hopper_fp8")),
        ("1x128", "128x128", DECODE, ("mma_decode", "mma_decode", "hopper_fp8_decode")),
        ("rowwise", "tensorwise", PREFILL, ("mma_upcast", "mma_fp8", "hopper_fp8")),
        ("mxfp8", "bf16", PREFILL, ("mma_16bit", "mma_16bit", "hopper_16bit")),
        ("bf16", "f32", PREFILL, ("mma_16bit", "mma_16bit", "hopper_16bit")),
        ("bf16", "128x128", PREFILL, ("mma_upcast", "mma_upcast", "hopper_upcast")),
        ("bf16", "nvfp4", DECODE, ("mma_decode", "mma_decode", "hopper_fp4_decode")),
        ("bf16", "int4", PREFILL, ("mma_upcast", "mma_upcast", "hopper_upcast_prefill")),
        ("1x128", "mxfp4", PREFILL, ("portable", "portable", "hopper_mxfp4_prefill")),
        ("bf16", "f32", DECODE, ("portable",) * 3),
    ],
)
def test_the_kernel_on_each_gpu(a, b, rows, kernels):
    generations = (80, 86, 87, 100, 103, 110, 130), (89, 120, 121), (90,)
    for capabilities, kernel in zip(generations, kernels, strict=True):
        assert {plan(a, b, rows, one)[0].name for one in capabilities} == {kernel}


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        ({"a": "bf16", "b": "f32"}, "cast float32 operands with .astype(jnp.bfloat16)"),
        ({"a": "bf16", "b": "int4", "capability": 80}, "weights.dequantize(jnp.bfloat16)"),
        ({"a": "1x128", "b": "nvfp4"}, "pass the tokens in bfloat16"),
        ({"a": "bf16", "b": "bf16", "rows": DECODE, "k": 1020}, "pad their axes"),
    ],
)
def test_a_warning_names_its_remedy(case, remedy):
    assert remedy in plan(**case)[1]


def test_operands_are_converted_only_for_a_kernel_that_needs_it():
    assert plan("mxfp8", "mxfp8")[0].conversions == (Conversion.UPCAST, Conversion.KEEP)
    assert plan("mxfp8", "mxfp8", capability=100)[0].conversions == (Conversion.KEEP,) * 2


def test_a_kernel_can_be_named():
    assert plan("mxfp8", "mxfp8", kernel="hopper_16bit")[0].conversions == (Conversion.UPCAST,) * 2
    assert plan("1x128", "128x128", kernel="portable")[0].name == "portable"
    for capability, name in ((80, "hopper_fp8"), (90, "hopper_16bit"), (90, "fastest")):
        with pytest.raises(ValueError, match=f"kernel '{name}' cannot multiply"):
            plan("1x128", "128x128", capability=capability, kernel=name)


def test_what_the_registry_does_not_know_is_refused_by_name():
    with pytest.raises(ValueError, match=r"8\.0 or later"):
        plan("bf16", "bf16", capability=75)
    with pytest.raises(ValueError, match="float8_e4m3fnuz"):
        plan(np.dtype(jnp.float8_e4m3fnuz), "bf16")


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 103, 110, 120])
@pytest.mark.parametrize("rows", [DECODE, PREFILL])
def test_only_10_x_takes_cutlass_and_not_in_decode(capability, rows):
    request, served = Request(True, capability), set()
    with using_capability(capability):
        for name in FORMATS:
            a, b = operand(name, (rows, 1024)), operand(name, (GROUPS, 1024, 1024))
            if choose_kernel(a, b, request).is_cutlass:
                served.add(name)
    # The scales of "1x128" and "128x128" are any floats.
    expected = {"bf16", "e8m0", "mxfp8", "mxfp4", "nvfp4"}
    assert served == (expected if capability in (100, 103) and rows == PREFILL else set())


@pytest.mark.parametrize("name", ["bf16", "mxfp8", "nvfp4", "128x128"])
def test_a_build_without_cutlass_gives_the_command_on_10_x(monkeypatch, name):
    monkeypatch.setattr(ffi.kernels, "has_blackwell_code_for", lambda capability: False)
    found, warning = plan(name, name, capability=100)
    assert found.name.startswith("mma_")
    assert ("SGMM_BLACKWELL=ON" in (warning or "")) == (name != "128x128")
    assert plan(name, name, DECODE, 100)[1] is None
    assert plan(name, name, capability=120)[1] is None
