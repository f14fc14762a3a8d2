"""A `Quantized` in pickles and Orbax checkpoints, today's and those of the first format."""

import pickle
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
from checks import assert_equal
from harness import assert_same_bits
from oracle import F32, RECIPES

from jax_sgmm import Quantized

# Users hold files like these, so never write them again. A new format gets a new folder.
FIRST_FORMAT = Path(__file__).parent / "format_v1"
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
