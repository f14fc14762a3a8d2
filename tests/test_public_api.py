"""The public names and signatures, which are kept for good."""

import inspect

import pytest

import jax_sgmm
from jax_sgmm import interop

LAYER_BIASES = "*, b_in=None, b_out=None, activation='swiglu', recipe='blockwise'"
SIGNATURES = {
    "Quantized": "data, scale=None, *, block=None, group_scale=None, group_sizes=None",
    "ClampedSwiGLU": "limit=7.0, alpha=1.702, offset=1.0",
    "quantize": "x, recipe='blockwise', group_sizes=None, *, axis=-1, activation=None, "
    "dtype=None, block=None, differentiable=False",
    "quantize_grad": "dy, recipe='blockwise', group_sizes=None, *, axis=-1, activation=None, "
    "x=None, dtype=None, dbias=True",
    "quantize_weights": "w, recipe='blockwise'",
    "scaled_grouped_mm": "a, b, group_sizes=None, *, bias=None, group_offset=None, "
    "out_dtype=bfloat16, fast_accum=False",
    "ragged_dot": "lhs, rhs, group_sizes, precision=None, preferred_element_type=None, "
    "group_offset=None, out_sharding=None, *, recipe='blockwise'",
    "grouped_dense": "x, w, group_sizes, *, bias=None, activation=None, recipe='blockwise', "
    "group_offset=None, w_quantized=None",
    "moe_mlp": f"x, w_in, w_out, group_sizes, {LAYER_BIASES}, group_offset=None, w_quantized=None",
    "moe_layer": f"x, expert_ids, gates, w_in, w_out, {LAYER_BIASES}, axis_name=None, "
    "w_quantized=None",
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
}


def parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))[1:-1].replace("<class 'jax.numpy.bfloat16'>", "bfloat16")


def test_exported_names():
    assert set(jax_sgmm.__all__) - {"interop"} == {*SIGNATURES, "FallbackWarning"}
    assert set(interop.__all__) == {*INTEROP_SIGNATURES, "ScalingType", "SwizzleType"}
    assert issubclass(jax_sgmm.FallbackWarning, Warning)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert parameters(getattr(jax_sgmm, name)) == SIGNATURES[name]


@pytest.mark.parametrize("name", INTEROP_SIGNATURES)
def test_interop_signatures(name):
    assert parameters(getattr(interop, name)) == INTEROP_SIGNATURES[name]
