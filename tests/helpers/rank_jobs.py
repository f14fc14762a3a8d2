"""What the ranks of `ranks.py` compute. Inputs are seeded, so the tests can draw them again."""

import importlib
import sys
import time
from typing import NamedTuple
from unittest import mock

import adapters
import inputs
import jax
import model_folders
import numpy as np
import training
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from layouts import WAYS, layer_in, routings, specs_of
from oracle import BF16, F32
from programs import ROOT
from sharded import make_mesh, shardings

from jax_sgmm import Parallel, Recipe, count_rounds, moe_layer, quantize_weights
from jax_sgmm.interop import load_experts
from jax_sgmm.interop.loading.files import Tensor

# An expert has enough rows for the fused GEMMs, and half of either width is a whole block.
TOKENS, CHOICES, EXPERTS, HIDDEN, WIDTH, ADAPTER_RANK = 256, 3, 8, 256, 256, 8


def mesh_of_all_ranks(kind):
    return make_mesh(kind, jax.devices(), a=2, b=2)


def placed(arrays, mesh, spec):
    """Unlike `device_put`, this needs no collective to check that the ranks' arrays agree."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), arrays
    )


def with_w_quantized(w_in, w_out, recipe, **rest):
    pairs = tuple(quantize_weights(w, recipe) for w in w_in), quantize_weights(w_out, recipe)
    return moe_layer(w_in=w_in, w_out=w_out, w_quantized=pairs, recipe=recipe, **rest)


class Connect(NamedTuple):
    """The sums of the devices' numbers over both axes, and over each."""

    def prepare(self, folder):
        mesh = mesh_of_all_ranks("explicit")
        numbers = placed(np.arange(4, dtype=F32).reshape(2, 2), mesh, P("a", "b"))
        with jax.set_mesh(mesh):
            add = jax.jit(lambda numbers: [numbers.sum(axis) for axis in (None, 0, 1)])
            compiled = add.lower(numbers).compile()
        return lambda: compiled(numbers)


class Step(NamedTuple):
    """A layer's result, gradients and count of rounds, for each of several routings."""

    parallel: Parallel
    way: str  # a key of `layouts.WAYS`
    recipe: str | None = "blockwise"
    w_quantized: bool = False
    adapters: bool = False

    def inputs(self):
        """Arrays by name, `dy` and the routings: even, skewed, absent, and the first again."""
        rng = np.random.default_rng(0)
        arrays, dy, ids = training.layer_inputs(rng, TOKENS, CHOICES, EXPERTS, HIDDEN, WIDTH, BF16)
        arrays["gates"] = abs(arrays["gates"])  # so that a token's results cannot cancel
        if self.adapters:
            arrays = adapters.with_factors(rng, arrays, ADAPTER_RANK, BF16)
        even, skewed, absent = routings(rng, ids.shape, EXPERTS)
        return arrays, dy, [even, skewed, absent, even]

    def prepare(self, folder):
        arrays, dy, all_ids = self.inputs()
        mesh, specs = mesh_of_all_ranks(WAYS[self.way]), specs_of(self.parallel)
        arrays = arrays if self.adapters else training.split_halves(arrays)
        arrays = {name: placed(array, mesh, specs[name]) for name, array in arrays.items()}
        dy, all_ids = placed((dy, all_ids), mesh, specs["x"])
        function = with_w_quantized if self.w_quantized else adapters.adapted(moe_layer)
        layer = layer_in(self.way, self.parallel, function, recipe=self.recipe)
        gradients = training.with_gradients(lambda ids, **arrays: layer(arrays, ids))

        def step(arrays, dy, ids):
            rounds = count_rounds(ids, EXPERTS, self.parallel) if self.parallel.experts else 1
            return gradients(arrays, dy, ids), rounds

        of_results = shardings(
            mesh, ({name: specs[name] for name in arrays} | {"y": specs["x"]}, P())
        )
        with jax.set_mesh(mesh):
            jitted = jax.jit(step, out_shardings=of_results)
            compiled = jitted.lower(arrays, dy, all_ids[0]).compile()
        return lambda: [jax.block_until_ready(compiled(arrays, dy, ids)) for ids in all_ids]


class Serving(NamedTuple):
    """A checkpoint's layer, loaded with its experts split: its result, and the bytes read."""

    family: str
    parallel: Parallel

    def inputs(self):
        """The checkpoint's tensors, their values, and the layer's first three arguments."""
        rng = np.random.default_rng(0)
        tensors, values = model_folders.draw_layer(rng, model_folders.FAMILIES[self.family])
        x = inputs.normal(rng, (24, model_folders.HIDDEN), BF16)
        ids = rng.integers(0, model_folders.EXPERTS, (24, 2), np.int32)
        return tensors, values, (x, ids, rng.uniform(0.2, 1, ids.shape).astype(F32))

    def prepare(self, folder):
        (tensors, _, tokens), mesh = self.inputs(), mesh_of_all_ranks("explicit")
        folder.mkdir(parents=True)
        model_folders.write_folder(folder, model_folders.FAMILIES[self.family].config, tensors)
        tokens = placed(tokens, mesh, specs_of(self.parallel)["x"])
        serve = jax.jit(lambda experts, *tokens: experts(*tokens, parallel=self.parallel))
        read, sizes = Tensor.read, []

        def counting_read(*args):
            sizes.append((array := read(*args)).nbytes)
            return array

        def run():
            with jax.set_mesh(mesh), mock.patch.object(Tensor, "read", counting_read):
                sharding = P(self.parallel.experts)
                experts = load_experts(folder, model_folders.LAYER, sharding=sharding)
                return serve(experts, *tokens), sum(sizes)

        return run


class Training(NamedTuple):
    """The held-out losses of `examples/train_moe.py` with `--mesh 2x2 --fsdp`, by step."""

    steps: int

    def prepare(self, folder, on_mesh=True):
        with mock.patch.object(sys, "path", [*sys.path, str(ROOT / "examples")]):
            example = importlib.import_module("train_moe")
        config = example.PRESETS["cpu"]._replace(width=256, layers=1, batch=8, steps=self.steps)
        text, held_out = example.split_text(example.python_manual(), config)
        texts, parallel = (text, held_out[: 2 * config.batch * config.length]), None
        if on_mesh:
            mesh = make_mesh("auto", jax.devices(), data=2, expert=2)
            parallel = Parallel(tokens=mesh.axis_names, experts="expert", fsdp="data", mesh=mesh)
        trainer = example.Trainer(config, Recipe("blockwise"), parallel, microbatches=1)
        # These fill the caches of the trainer's jitted functions.
        state = trainer.start.eval_shape(0)
        windows, count = next(example.held_out_batches(held_out, config))
        trainer.start.lower(0).compile()
        trainer.update.lower(state, windows).compile()
        trainer.summed_loss.lower(state[0], windows, count).compile()
        return lambda: trainer.train(texts, 0, "blockwise", None)


class Hang(NamedTuple):
    """Rank 0 never ends this job."""

    def prepare(self, folder):
        return lambda: time.sleep(3600 * (jax.process_index() == 0))
