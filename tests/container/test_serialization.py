"""A `Quantized` in pickles and Orbax checkpoints, today's and those of the first format."""

import pickle
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
import stored_kinds
from checks import assert_equal, assert_within
from harness import assert_same_bits
from inputs import normal
from oracle import BF16, F32, F64, RECIPES

from jax_sgmm import Quantized, scaled_grouped_mm

# Users hold files like these, so never write them again. A new format gets a new folder.
FIRST_FORMAT = Path(__file__).parents[1] / "format_v1"
WEIGHTS = ((np.arange(2 * 3 * 40).reshape(2, 3, 40) * 37 % 101 - 50) / 7).astype(F32)


def sample(recipe):
    """`WEIGHTS` as a right operand, and its value."""
    form = oracle.value_format(recipe, stack=True)
    groups = [oracle.quantize_group(member, form) for member in WEIGHTS]
    data = np.stack([group.data for group in groups]).astype(form.element)
    scale = form.block and np.stack([g.scale for g in groups]).astype(oracle.SCALE_DTYPE[recipe])
    group_scale = (
        None if groups[0].group_scale is None else np.stack([g.group_scale for g in groups])
    )
    weights = Quantized(data, scale, block=form.block, group_scale=group_scale)
    return weights.mT, np.stack([group.value for group in groups]).mT


def samples():
    return {recipe: sample(recipe)[0] for recipe in RECIPES}


def restore(path, like):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    with checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


def save(path, tree):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def blank(tree):
    return jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), tree)


def test_pickle_round_trip(platform):
    on_device = jax.device_put(samples())
    assert_same_bits(pickle.loads(pickle.dumps(on_device)), samples())


def test_orbax_round_trip(platform, tmp_path):
    save(tmp_path / "weights", jax.device_put(samples()))
    assert_same_bits(restore(tmp_path / "weights", blank(samples())), samples())


def test_the_first_pickle_format_still_loads(cpu):
    loaded = pickle.loads((FIRST_FORMAT / "weights.pickle").read_bytes())
    assert_same_bits(loaded, samples())
    values = cpu.run(lambda tree: {name: tree[name].dequantize() for name in tree}, loaded)
    for recipe in RECIPES:
        np.testing.assert_allclose(values[recipe], sample(recipe)[1], rtol=2e-7)


def test_the_first_orbax_format_still_loads(cpu):
    loaded = restore(FIRST_FORMAT / "orbax", blank(samples()))
    assert_same_bits(loaded, samples())
    assert_equal(loaded["nvfp4"].shape, WEIGHTS.mT.shape)


@pytest.fixture(scope="module")
def kinds():
    with jax.default_device(jax.devices("cpu")[0]):
        return stored_kinds.kinds()


@pytest.fixture(scope="module")
def todays(kinds):
    return {name: kind.quantized for name, kind in kinds.items()}


def stored_pickle():
    return pickle.loads((FIRST_FORMAT / "kinds.pickle").read_bytes())


def test_every_kind_survives_a_round_trip(platform, todays, tmp_path):
    on_device = jax.device_put(jax.device_get(todays))
    assert_same_bits(pickle.loads(pickle.dumps(on_device)), todays)
    save(tmp_path / "kinds", on_device)
    assert_same_bits(restore(tmp_path / "kinds", blank(todays)), todays)


def test_every_released_kind_loads_from_a_pickle(cpu, todays):
    assert_same_bits(stored_pickle(), todays)


def test_every_released_kind_loads_from_orbax(cpu, todays):
    assert_same_bits(restore(FIRST_FORMAT / "kinds_orbax", blank(todays)), stored_pickle())


def test_every_released_kind_keeps_its_value(platform, kinds):
    loaded = stored_pickle()
    values = platform.run(lambda tree: {name: tree[name].dequantize() for name in tree}, loaded)
    for name, kind in kinds.items():
        np.testing.assert_allclose(values[name], kind.value, rtol=3e-7, err_msg=name)


@pytest.mark.parametrize("name", ["from_nvfp4_rows", "weights_mxfp4_backward", "ragged_axis_mxfp8"])
def test_released_operands_still_multiply(platform, rng, kinds, name):
    b, value, sizes = stored_pickle()[name], kinds[name].value, stored_kinds.SIZES
    a = normal(rng, (stored_kinds.ROWS, b.shape[-2]), BF16)
    spans = oracle.group_rows(sizes, len(a))
    if b.ndim == 3:
        expected = np.concatenate([a[rows].astype(F64) @ value[g] for g, rows in enumerate(spans)])
    else:
        expected = np.stack([a[:, rows].astype(F64) @ value[rows] for rows in spans])
    result = platform.run(lambda a, b: scaled_grouped_mm(a, b, sizes, out_dtype=F32), a, b)
    assert_within(result, expected, 1e-3)
