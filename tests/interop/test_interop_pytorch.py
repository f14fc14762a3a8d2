"""PyTorch's call: every rank combination and scale layout, and PyTorch's own results."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import oracle
import pytest
from checks import assert_equal, assert_groups_close, assert_within
from foreign import random_bytes, swizzled, unpacked
from oracle import BF16, E2M1, E4M3, E5M2, E8M0, F32, F64

from jax_sgmm.interop import ScalingType, SwizzleType, scaled_grouped_mm

FORMS = ("2Dx3D", "2Dx2D", "3Dx2D", "3Dx3D")
SIZES, DEAD = (133, 0, 50), 7
M, K, N = 40, 160, 144


class Format(NamedTuple):
    recipe: object
    element: np.dtype  # uint8 is packed FP4
    block: tuple | None
    scale_dtype: np.dtype = F32
    swizzle: bool = False


TENSOR, ROW = (
    Format(ScalingType.TensorWise, E5M2, None),
    Format(ScalingType.RowWise, E4M3, (1, None)),
)
MX = Format(ScalingType.BlockWise1x32, E4M3, (1, 32), E8M0)
NV = Format([ScalingType.BlockWise1x16, ScalingType.TensorWise], np.uint8, (1, 16), E4M3)
TOKENS = Format(ScalingType.BlockWise1x128, E4M3, (1, 128))
PAIRS = {
    "tensorwise": (TENSOR, TENSOR),
    "rowwise": (ROW, ROW),
    "blockwise": (TOKENS, Format(ScalingType.BlockWise128x128, E4M3, (128, 128))),
    "mx": (MX._replace(element=E2M1), MX),
    "mx swizzled": (MX._replace(swizzle=True), MX._replace(swizzle=True, element=np.uint8)),
    "nvfp4, one swizzled": (NV, NV._replace(swizzle=True)),
}


def elements(rng, shape, element):
    """Stored data, and its value."""
    if element == np.uint8:
        packed = random_bytes((*shape[:-1], shape[-1] // 2), rng.integers(1000))
        return packed, unpacked(packed)
    data = rng.normal(size=shape).astype(element)
    return data, data.astype(F64)


def block_scales(rng, shape, form):
    columns = -(-shape[1] // form.block[1]) if form.block[1] else 1
    return rng.uniform(0.25, 4, (-(-shape[0] // form.block[0]), columns)).astype(form.scale_dtype)


def operand(rng, form, rows, k, split, spans):
    """Data with K last, PyTorch's scale argument for it, and the value of each group."""
    data, value = elements(rng, (rows, k) if split else (len(spans), rows, k), form.element)
    parts = [value[s] if split == "rows" else value[:, s] for s in spans] if split else list(value)
    arguments = []
    if form.block:
        if split == "rows" and not form.swizzle:
            whole = block_scales(rng, value.shape, form)
            scales, parts = [whole], [(value * expand(whole, form, value))[s] for s in spans]
        else:
            scales = [block_scales(rng, part.shape, form) for part in parts]
            parts = [p * expand(s, form, p) for p, s in zip(parts, scales, strict=True)]
        arguments.append(lay_out(scales, form, split))
    if form.block in (None, NV.block):
        arguments.append(rng.uniform(0.25, 4, len(spans)).astype(F32))
        parts = [part * factor for part, factor in zip(parts, arguments[-1], strict=True)]
    return data, arguments if len(arguments) > 1 else arguments[0], parts


def expand(scale, form, value):
    return oracle.expand(scale.astype(F64), form.block, value.shape)


def lay_out(scales, form, split):
    if form.swizzle:
        slack = np.full(512, 0xFF, np.uint8).view(form.scale_dtype)
        return np.concatenate([*map(swizzled, scales), slack]).reshape(-1, 4)
    if form.block[1] is None:
        return np.concatenate(scales)[:, 0] if split else np.stack(scales)[..., 0]
    if split == "k":
        return np.hstack([*scales, np.full((len(scales[0]), 2), np.nan, form.scale_dtype)])
    return scales[0] if split else np.stack(scales)


def problem(form, formats, sizes=SIZES, dead=DEAD):
    """The array arguments, the others, and the float64 result."""
    rng, length = np.random.default_rng(0), sum(sizes) + dead
    spans = oracle.group_rows(sizes, length)
    m, k, n, splits = {
        "2Dx3D": (length, K, N, ("rows", None)),
        "2Dx2D": (M, length, N, ("k", "k")),
        "3Dx2D": (M, K, length, (None, "rows")),
        "3Dx3D": (M, K, N, (None, None)),
    }[form]
    a, scale_a, lefts = operand(rng, formats[0], m, k, splits[0], spans)
    b, scale_b, rights = operand(rng, formats[1], n, k, splits[1], spans)
    products = [left @ right.T for left, right in zip(lefts, rights, strict=True)]
    if form == "2Dx3D":
        result = np.vstack([*products, np.zeros((dead, n))])
    else:
        result = (
            np.hstack([*products, np.zeros((m, dead))]) if form == "3Dx2D" else np.stack(products)
        )
    offs = None if form == "3Dx3D" else np.cumsum(sizes, dtype=np.int32)
    options = {"output_dtype": F32}
    for side, one in zip("ab", formats, strict=True):
        options |= {f"scale_recipe_{side}": one.recipe, f"swizzle_{side}": SwizzleType(one.swizzle)}
    arrays = {"mat_a": a, "mat_b": b.mT, "scale_a": scale_a, "scale_b": scale_b, "offs": offs}
    return arrays, options, result


def call(options, arrays):
    return scaled_grouped_mm(**arrays, **options)


def assert_result(form, actual, expected, sizes=SIZES):
    if form == "3Dx2D":
        actual, expected = actual.T, expected.T
    spans = oracle.group_rows(sizes, len(actual)) if actual.ndim == 2 else None
    assert_groups_close(actual, expected, spans)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.cpu_every(3)
def test_every_form_and_scale_layout(platform, form, pair):
    arrays, options, expected = problem(form, PAIRS[pair])
    # jax 0.10.2 refuses an FP4 argument to a program that was compiled ahead of time.
    element = arrays["mat_a"].dtype
    mat_a = arrays.pop("mat_a").astype(E4M3 if element == E2M1 else element)

    def product(mat_a, arrays):
        return call(options, arrays | {"mat_a": mat_a.astype(element)})

    assert_result(form, platform.run(product, mat_a, arrays, launches=["product"]), expected)


def test_bias_reaches_live_rows_only(backend):
    arrays, options, expected = problem("2Dx3D", PAIRS["rowwise"])
    bias = np.random.default_rng(1).normal(0, 30, (len(SIZES), N)).astype(BF16)
    expected[: sum(SIZES)] += bias.astype(F64).repeat(SIZES, axis=0)
    options |= {"output_dtype": BF16, "use_fast_accum": True, "contraction_dim": (-1, -2)}
    actual = backend.run(functools.partial(call, options), arrays | {"bias": bias})
    assert actual.dtype == BF16
    assert_result("2Dx3D", actual, expected)


def test_device_offs_are_clipped_to_rise_inside_the_matrix(platform):
    arrays, options, _ = problem("2Dx3D", PAIRS["mx swizzled"], (128, 0, 62), dead=0)
    compiled = platform.compile(functools.partial(call, options), arrays)
    for hostile, clean in [
        ([128, 5, 2**31 - 1], [128, 128, 190]),
        ([-(2**31), 2**31 - 1, -4], [0, 190, 190]),
    ]:
        actual, expected = (compiled(arrays | {"offs": np.int32(o)}) for o in (hostile, clean))
        assert np.isfinite(expected).all()
        assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("form", "pair", "cut"),
    [
        ("2Dx3D", "mx swizzled", np.s_[:512]),
        ("2Dx2D", "mx swizzled", np.s_[:256]),
        ("2Dx2D", "blockwise", np.s_[:, :2]),
    ],
)
def test_missing_scales_raise_for_host_offs_and_give_nan_for_device_offs(cpu, form, pair, cut):
    arrays, options, expected = problem(form, PAIRS[pair])
    arrays["scale_a"] = arrays["scale_a"][cut]
    with pytest.raises(ValueError, match="scale_a must have"):
        call(options, arrays)
    actual = cpu.run(functools.partial(call, options), arrays)
    first, _, last = oracle.group_rows(SIZES, len(actual)) if form == "2Dx3D" else range(3)
    assert_within(actual[first], expected[first], 1e-3)
    assert np.isnan(actual[last]).all()


def test_arguments_may_come_in_looser_forms(cpu):
    arrays, options, expected = problem("2Dx3D", (TENSOR, ROW))
    expected[: sum(SIZES)] *= 2 / arrays["scale_a"].repeat(SIZES)[:, None]
    for changes in (
        {"scale_a": 2, "offs": arrays["offs"].tolist()},
        {"scale_a": [2.0, 2.0, 2.0], "offs": jax.device_put(arrays["offs"].astype(np.uint8))},
        {"scale_a": [np.float64(2)], "scale_recipe_a": [0], "swizzle_a": [0]},
        {"scale_a": np.full((1, 1), 2, BF16), "scale_b": arrays["scale_b"][:, None].astype(F64)},
    ):
        assert_result(
            "2Dx3D", np.asarray(scaled_grouped_mm(**arrays | options | changes)), expected
        )


@pytest.mark.parametrize(
    ("kind", "message", "changes"),
    [
        (TypeError, "mat_a must have dtype", {"mat_a": np.ones((190, K), BF16)}),
        (ValueError, "mat_b must be", {"mat_b": np.ones(K, E4M3)}),
        (ValueError, "mat_b .* has K = 320", {"mat_b": np.ones((3, K, N), np.uint8)}),
        (ValueError, "offs is None", {"offs": None}),
        (ValueError, "take no offs", {"mat_a": np.ones((3, M, K), E4M3)}),
        (ValueError, "offs must rise", {"offs": list(SIZES)}),
        (ValueError, "at most 190", {"offs": [1, 2, 2**32 + 3]}),
        (ValueError, "offs has 2 groups", {"offs": [1, 2]}),
        (TypeError, "offs must hold integers", {"offs": [1.0, 2.0, 3.0]}),
        (ValueError, "scale_b must have shape", {"scale_b": np.ones((N, 3), F32)}),
        (ValueError, "1 or 3 TensorWise", {"scale_recipe_a": ScalingType.TensorWise}),
        (TypeError, "scale_a must have dtype", {"scale_recipe_a": ScalingType.BlockWise1x32}),
        (ValueError, "scale_a must have shape", {"scale_recipe_a": ScalingType.BlockWise1x128}),
        (ValueError, "one array for each", {"scale_recipe_a": NV.recipe}),
        (ValueError, "one recipe or", {"scale_recipe_a": [1, 0], "scale_a": [F32.type(1)] * 2}),
        (TypeError, "scale_recipe_b must be", {"scale_recipe_b": "rowwise"}),
        (ValueError, "scale_recipe_b must be", {"scale_recipe_b": 6}),
        (ValueError, "swizzle_a is", {"swizzle_a": SwizzleType.SWIZZLE_32_4_4}),
        (ValueError, "contraction_dim", {"contraction_dim": (0, 1)}),
        (TypeError, "output_dtype", {"output_dtype": E4M3}),
        (ValueError, "bias must have shape", {"bias": np.ones(N, F32)}),
    ],
)
def test_errors_name_the_argument(cpu, kind, message, changes):
    arrays, options, _ = problem("2Dx3D", PAIRS["rowwise"])
    with pytest.raises(kind, match=message):
        scaled_grouped_mm(**arrays | options | changes)


def pytorch_product(torch, arrays, device):
    def fp8(array):
        stored = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8))
        return stored.to(device).view(torch.float8_e4m3fn)

    scale_a, scale_b, offs = (
        None if arrays[name] is None else torch.tensor(arrays[name].copy(), device=device)
        for name in ("scale_a", "scale_b", "offs")
    )
    a, b = fp8(arrays["mat_a"]), fp8(arrays["mat_b"].mT).mT
    result = torch._scaled_grouped_mm(a, b, scale_a, scale_b, offs=offs, out_dtype=torch.bfloat16)
    return result.float().cpu().numpy()


def test_the_same_bytes_give_pytorchs_results(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a CUDA build of PyTorch, and compute capability 9.0")
    # PyTorch needs multiples of 16 and no empty group, and leaves dead rows unwritten.
    problems = [problem(form, PAIRS["rowwise"], (144, 16, 48), dead=0) for form in FORMS]
    inputs, options = [arrays for arrays, _, _ in problems], problems[0][1] | {"output_dtype": BF16}
    ours = gpu.run(lambda inputs: [call(options, arrays) for arrays in inputs], inputs)
    for form, arrays, actual in zip(FORMS, inputs, ours, strict=True):
        assert_within(actual, pytorch_product(torch, arrays, "cuda").astype(F64), 5e-3, form)
