"""The `Quantized` container."""

import pickle
import sys

import inputs
import jax
import numpy as np
import pytest
from checks import assert_equal
from inputs import device_sizes
from oracle import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32

from jax_sgmm import Quantized, quantize, scaled_grouped_mm


@pytest.mark.parametrize(
    ("shape", "element", "block", "scale_dtype", "group_shape"),
    [
        ((130, 200), E4M3, (128, 128), F32, None),
        ((7, 200), E5M2, (1, None), BF16, ()),
        ((7, 43), E4M3, None, None, None),
        ((2, 7, 70), E2M1, (1, 32), E8M0, ()),
        ((2, 7, 43), E2M1, (1, 16), E4M3, (2, 7)),
        ((2, 7, 43), E4M3, (3, 5), F16, (2,)),
    ],
    ids=str,
)
def test_value_is_data_times_both_scales(
    platform, rng, shape, element, block, scale_dtype, group_shape
):
    stored, value = inputs.stored(rng, shape, element, block, scale_dtype, group_shape)
    full, transposed, narrow = platform.run(
        lambda q: (q.dequantize(), q.mT.dequantize(), q.dequantize(BF16)), stored
    )
    assert (full.dtype, narrow.dtype) == (F32, BF16)
    np.testing.assert_allclose(full, value, rtol=2e-7)
    assert_equal(transposed, full.mT)
    assert_equal(narrow, full.astype(BF16))


def test_group_sizes_spread_a_group_scale_over_rows(platform):
    def value(data, group_scale, sizes):
        return Quantized(data, group_scale=group_scale, group_sizes=sizes).dequantize()

    data = np.ones((6, 4), E4M3)
    data[5] = np.nan
    actual = platform.run(value, data, np.array([2, np.nan, 5], F32), device_sizes(2, 0, 3))
    assert_equal(actual[:, 0], [2, 2, 5, 5, 5, 0])


def test_transposing_changes_the_view_alone(rng):
    stored, _ = inputs.stored(rng, (2, 7, 200), E4M3, (1, 128))
    view = stored.mT
    assert (stored.shape, view.shape, view.mT.shape) == ((2, 7, 200), (2, 200, 7), (2, 7, 200))
    assert view.ndim == 3
    assert view.data is stored.data and view.scale is stored.scale
    assert jax.tree.structure(view) != jax.tree.structure(stored)
    assert jax.tree.structure(view.mT) == jax.tree.structure(stored)


def test_a_ragged_axis_keeps_its_logical_shape():
    result = jax.eval_shape(lambda x: quantize(x, "mxfp8", [3, 5], axis=0), np.ones((9, 40), F32))
    assert (result.shape, result.mT.shape, result.ndim) == ((9, 40), (40, 9), 2)


def test_a_scalar_group_scale_is_stored_for_each_member(cpu):
    assert_equal(Quantized(np.ones((3, 2, 4), E4M3), group_scale=0.5).group_scale, [0.5] * 3)


def test_it_is_immutable():
    stored = Quantized(np.ones((2, 4), E4M3))
    with pytest.raises(AttributeError):
        stored.data = np.zeros((2, 4), E4M3)


def test_leaves_have_fixed_keys_in_a_fixed_order():
    result = jax.eval_shape(lambda x: quantize(x, "nvfp4", [3, 5]), np.ones((8, 32), F32))
    keys = [
        jax.tree_util.keystr(path, simple=True) for path, _ in jax.tree.leaves_with_path(result)
    ]
    assert keys == ["data", "scale", "group_scale", "group_sizes"]


def test_unflattening_accepts_placeholders(rng):
    stored, _ = inputs.stored(rng, (2, 7, 32), E2M1, (1, 16), E4M3, (2,))
    placeholder = object()
    assert jax.tree.map(lambda _: placeholder, stored.mT).scale is placeholder
    assert jax.tree.map(lambda leaf: np.zeros((5, *leaf.shape)), stored).data.shape == (5, 2, 7, 32)


@pytest.mark.parametrize("group_scales", [[2, 3], np.array([2, 3]), np.array([2.0, 3.0])], ids=repr)
def test_scales_may_be_integers_or_float64(cpu, group_scales):
    data, scale = np.ones((2, 1, 1), E4M3), np.reshape(group_scales, (2, 1, 1)).tolist()
    with jax.enable_x64(True):
        value = Quantized(data, scale, block=(1, 1), group_scale=group_scales).dequantize()
    assert_equal(value.ravel(), [4, 9])


def test_a_member_of_a_stack_keeps_a_group_scale_for_each_row(cpu, rng):
    def use(member):
        return member.dequantize(), scaled_grouped_mm(np.eye(32), member.mT, out_dtype=F32)

    stored, value = inputs.stored(rng, (2, 7, 32), E2M1, (1, 16), E4M3, (2, 7))
    dequantized, product = jax.jit(jax.vmap(use))(stored)
    np.testing.assert_allclose(dequantized, value, rtol=1e-6)
    np.testing.assert_allclose(product.mT, value, rtol=1e-6)


@pytest.mark.parametrize("k", [256, 200], ids=["whole blocks", "a partial block"])
def test_passing_it_to_a_compiled_function_runs_no_python_code(cpu, rng, k):
    def python_calls(weights):
        function, calls = jax.jit(lambda weights: 0), []
        function(weights), function(weights)
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            function(weights)
        finally:
            sys.setprofile(None)
        return calls.count("call")

    weights = [inputs.stored(rng, (2, 8, k), E4M3, (1, 128))[0].mT for _ in range(3)]
    assert python_calls(weights) == python_calls([(w.data, w.scale) for w in weights])


def test_use_as_a_pytree_changes_neither_its_pickle_nor_its_views(cpu, rng):
    stored, _ = inputs.stored(rng, (2, 7, 200), E4M3, (1, 128))
    before = pickle.dumps(stored)
    jax.tree.leaves(stored)
    assert pickle.dumps(stored) == before
    assert jax.tree.map(np.asarray, stored.mT).shape == (2, 200, 7)
