"""The released names and signatures. Names and optional keywords may be added, and nothing else.

When a release adds some, add them here. Never change or remove an entry.
"""

import dataclasses
import inspect
import re

import numpy as np
import pytest
from oracle import E4M3, F32

import jax_sgmm
from jax_sgmm import ClampedSwiGLU, Quantized, activations, interop, quantized
from jax_sgmm._src.backends.cuda import ffi
from jax_sgmm.backends import cuda

LAYER_BIASES = "*, b_in=None, b_out=None, activation='swiglu', recipe='blockwise'"
SIGNATURES = {
    "Quantized": "data, scale=None, *, block=None, group_scale=None, group_sizes=None",
    "ClampedSwiGLU": "limit=7.0, alpha=1.702, offset=1.0",
    "quantize": "x, recipe='blockwise', group_sizes=None, *, axis=-1, activation=None, "
    "dtype=None, block=None, differentiable=False",
    "quantize_grad": "dy, recipe='blockwise', group_sizes=None, *, axis=-1, activation=None, "
    "x=None, dtype=None, dbias=True",
    "quantize_weights": "w, recipe='blockwise', *, transposed=False",
    "scaled_grouped_mm": "a, b, group_sizes=None, *, bias=None, group_offset=None, "
    "out_dtype=bfloat16, fast_accum=False",
    "ragged_dot": "lhs, rhs, group_sizes, precision=None, preferred_element_type=None, "
    "group_offset=None, out_sharding=None, *, recipe='blockwise', transposed=False",
    "grouped_dense": "x, w, group_sizes, *, bias=None, activation=None, recipe='blockwise', "
    "group_offset=None, w_quantized=None, transposed=False",
    "moe_mlp": f"x, w_in, w_out, group_sizes, {LAYER_BIASES}, group_offset=None, "
    "w_quantized=None, transposed=False",
    "moe_layer": f"x, expert_ids, gates, w_in, w_out, {LAYER_BIASES}, axis_name=None, "
    "w_quantized=None, transposed=False",
}
INTEROP_SIGNATURES = {
    "scaled_grouped_mm": "mat_a, mat_b, scale_a, scale_recipe_a, scale_b, scale_recipe_b, "
    "swizzle_a=None, swizzle_b=None, bias=None, offs=None, output_dtype=bfloat16, "
    "contraction_dim=(), use_fast_accum=False",
    "swizzle_scales": "scale",
    "unswizzle_scales": "flat, rows, cols",
    "quantize_packed": "flat, rows, cols, *, axis=-1, activation=None, x=None, dtype=None, "
    "swizzle=False",
    "from_fp8_blocks": "weight, weight_scale_inv, *, block=(128, 128)",
    "from_mxfp4": "blocks, scales, *, interleaved=False",
    "from_nvfp4": "weight, weight_scale, weight_scale_2",
    "export_experts": "experts, folder, layer, *, prefix=None",
    "save_adapters": "destination, layers, *, base, prefix=None",
    "load_adapters": "experts, folder, layer, *, prefix=None, model_type=None",
}
ENUMS = {
    "ScalingType": {
        "TensorWise": 0,
        "RowWise": 1,
        "BlockWise1x16": 2,
        "BlockWise1x32": 3,
        "BlockWise1x128": 4,
        "BlockWise128x128": 5,
    },
    "SwizzleType": {"NO_SWIZZLE": 0, "SWIZZLE_32_4_4": 1},
}


def without_added_keywords(function, released):
    """The parameters of `function`, less the optional keyword-only ones that `released` lacks."""
    names = {entry.partition("=")[0] for entry in released.split(", ")}
    kept = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name in names or p.kind != p.KEYWORD_ONLY or p.default is p.empty
    ]
    return re.sub(r"<class 'jax\.numpy\.(\w+)'>", r"\1", str(inspect.Signature(kept))[1:-1])


@pytest.mark.parametrize(
    ("function", "allowed"),
    [
        (lambda x, y=1, *, z=2: 0, True),
        (lambda x, y=1, *, new=None, z=2: 0, True),
        (lambda x, y=1, *, z=2, new: 0, False),
        (lambda x, y=1, new=None, *, z=2: 0, False),
        (lambda x, y=1, *, z=2, **new: 0, False),
        (lambda x, y=1, *, renamed=2: 0, False),
        (lambda x, y=1, *, z=3: 0, False),
        (lambda x, *, y=1, z=2: 0, False),
        (lambda x, /, y=1, *, z=2: 0, False),
    ],
)
def test_only_an_optional_keyword_counts_as_an_addition(function, allowed):
    released = "x, y=1, *, z=2"
    assert (without_added_keywords(function, released) == released) == allowed


def test_exported_names():
    assert set(jax_sgmm.__all__) >= {*SIGNATURES, "FallbackWarning", "interop"}
    assert set(interop.__all__) >= {*INTEROP_SIGNATURES, *ENUMS}
    assert issubclass(jax_sgmm.FallbackWarning, UserWarning)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    released = SIGNATURES[name]
    assert without_added_keywords(getattr(jax_sgmm, name), released) == released


@pytest.mark.parametrize("name", INTEROP_SIGNATURES)
def test_interop_signatures(name):
    released = INTEROP_SIGNATURES[name]
    assert without_added_keywords(getattr(interop, name), released) == released


@pytest.mark.parametrize("name", ENUMS)
def test_enum_members_equal_their_numbers(name):
    assert {member: getattr(interop, name)[member] for member in ENUMS[name]} == ENUMS[name]


def test_the_attributes_of_a_quantized(cpu):
    data, scale = np.ones((3, 8), E4M3), np.ones((3, 2), F32)
    q = Quantized(data, scale, block=(1, 4), group_scale=np.ones(2, F32), group_sizes=[1, 2])
    leaves = q.data, q.scale, q.group_scale, q.group_sizes
    assert [leaf.shape for leaf in leaves] == [(3, 8), (3, 2), (2,), (2,)]
    assert (q.value, q.block, q.shape, q.ndim, q.mT.shape) == (None, (1, 4), (3, 8), 2, (8, 3))
    assert without_added_keywords(q.dequantize, "dtype=float32") == "dtype=float32"
    keyed, structure = q.tree_flatten_with_keys()
    assert [key.name for key, _ in keyed] == ["data", "scale", "group_scale", "group_sizes"]
    assert Quantized.tree_unflatten(structure, leaves).data is q.data


def test_the_attributes_of_a_clamped_swiglu():
    fields = dataclasses.asdict(ClampedSwiGLU(3, 2, 1))
    assert fields.items() >= {"limit": 3, "alpha": 2, "offset": 1}.items()


def test_the_classes_that_pickles_name():
    assert activations.ClampedSwiGLU is ClampedSwiGLU
    assert quantized.Quantized is Quantized
    # A pickle passes these by position, so later fields must come last and have defaults.
    released = {"block": (1, 4), "transposed": True, "ragged_length": 5, "differentiable": False}
    structure = quantized.Structure(*released.values())
    assert {name: getattr(structure, name) for name in released} == released
    assert quantized.Structure(None)[:4] == (None, False, None, False)


def test_new_pickles_name_the_released_modules():
    assert Quantized.__module__ == quantized.Structure.__module__ == "jax_sgmm.quantized"
    assert ClampedSwiGLU.__module__ == "jax_sgmm.activations"


@pytest.mark.skipif(ffi.kernels is None, reason="needs the CUDA extension")
def test_the_targets_are_those_that_the_extension_serves():
    assert set(cuda.TARGETS) == set(ffi.kernels.handlers())
