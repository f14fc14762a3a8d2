"""The INT4 weights, `Experts`, module states and training run in `format_v2` still open."""

import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
import stored_layers
from checks import assert_equal, assert_within
from harness import assert_same_bits
from routers import softmax

from jax_sgmm import Recipe

# Users hold files like these, so never write them again. A new format gets a new folder.
SECOND_FORMAT = Path(__file__).parents[1] / "format_v2"
X = stored_layers.floats(3, stored_layers.FEATURES, period=17)
IDS, GATES = np.array([[0, 1]] * 3), np.array([[0.75, 0.25]] * 3, np.float32)


def unpickle(name):
    return pickle.loads((SECOND_FORMAT / name).read_bytes())


def restore(name, like):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    blank = jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), like)
    with checkpoint.StandardCheckpointer() as checkpointer:
        # On the host, since jax 0.10 refuses 4-bit arrays on a named device for their layout.
        return jax.device_get(checkpointer.restore(SECOND_FORMAT / name, blank))


@pytest.mark.parametrize("store", ["pickle", "orbax"])
def test_int4_weights(cpu, store):
    kinds = stored_layers.int4_kinds()
    todays = {name: kind.quantized for name, kind in kinds.items()}
    loaded = unpickle("int4.pickle") if store == "pickle" else restore("int4_orbax", todays)
    assert_same_bits(loaded, todays)
    values = cpu.run(lambda tree: {name: tree[name].dequantize() for name in tree}, loaded)
    for name, kind in kinds.items():
        assert_equal(values[name], kind.value)


@pytest.mark.parametrize("name", ["plain", "fp8", "mxfp4", "int4"])
def test_pickled_experts(cpu, name):
    loaded, layer = unpickle("experts.pickle")[name], stored_layers.layers()[name]
    assert_same_bits(loaded, layer.experts)  # which also compares the activation and the recipe
    y = cpu.run(lambda experts: experts(X, IDS, GATES, recipe=None), loaded)
    expected, _ = oracle.layer(X, IDS, GATES, **layer.values, activation=layer.experts.activation)
    assert_within(y, expected, 1e-4)


def test_the_states_of_modules(cpu):
    nnx = pytest.importorskip("flax.nnx")
    modules = stored_layers.modules()
    todays = {name: nnx.state(module) for name, module in modules.items()}
    loaded = restore("moe_orbax", todays)  # which refuses missing and further keys
    assert_same_bits(loaded, todays)

    graph, layer = nnx.graphdef(modules["quantized"]), stored_layers.layers()["mxfp4"]
    y = cpu.run(lambda state: nnx.merge(graph, state)(X)[0], loaded["quantized"])
    logits = X @ stored_layers.floats(stored_layers.FEATURES, stored_layers.EXPERTS)
    gates = np.array([softmax(row) for row in logits])
    expected, _ = oracle.layer(X, IDS, gates, **layer.values, activation=layer.experts.activation)
    assert_within(y, expected, 1e-4)


def test_a_training_run_gives_the_loss_that_it_recorded(cpu, example, tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    training = example("train_moe")
    config = training.Config(*stored_layers.TRAINING_CONFIG)
    trainer = training.Trainer(config, Recipe(None), None, 1)
    shapes = jax.eval_shape(trainer.start, 0)
    blank = jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), shapes)
    folder = shutil.copytree(SECOND_FORMAT / "train_moe" / "unquantized-0", tmp_path / "run")
    with checkpoint.CheckpointManager(folder) as saves:
        step, (params, _), curve = training.resume(saves, blank)
    _, held_out = training.split_text(stored_layers.TRAINING_TEXT, config)
    batches = training.held_out_batches(held_out, config)
    total = sum(float(trainer.summed_loss(params, *batch)) for batch in batches)
    assert step == config.steps
    assert total / (len(held_out) - 1) == pytest.approx(curve[step], 1e-3)
