"""Train a small byte-level mixture-of-experts language model, with its experts in FP8.

python examples/train_moe.py                                  # under two minutes on a CPU
python examples/train_moe.py --preset gpu --plot loss.png     # FP8 against unquantized
python examples/train_moe.py --mesh 2x2 --fsdp --accumulate 2 # FSDP x expert parallel
python examples/train_moe.py --text book.txt --checkpoint run # saves, and resumes
"""

import argparse
import collections
import contextlib
import functools
import re
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from byte_model import (
    Config,
    LanguageModel,
    held_out_batches,
    python_manual,
    split_text,
    windows_at,
)
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from text_file import read_text
from tqdm import tqdm

from jax_sgmm import Parallel, Recipe

RECIPES = ("blockwise", "rowwise", "tensorwise", "mxfp8", "mxfp4", "nvfp4")

PRESETS = {
    "cpu": Config(128, 128, 8, 2, layers=2, batch=16, length=64, steps=600, learning_rate=4e-3),
    "gpu": Config(256, 256, 16, 2, layers=3, batch=32, length=128, steps=300, learning_rate=2e-3),
}
EVALUATIONS = 10

# Tuning the model's few dense GEMMs would take XLA longer than the whole run, and might choose
# another order of sums for a resumed one.
jit = functools.partial(
    jax.jit, compiler_options={"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
)

Curve = dict[int, float]
State = tuple[nnx.State, optax.OptState]  # the parameters and the optimizer's moments
Text = tuple[np.ndarray, np.ndarray]


class Trainer:
    """The compiled steps for one recipe."""

    def __init__(
        self, config: Config, recipe: Recipe, parallel: Parallel | None, microbatches: int
    ):
        self.config, self.microbatches = config, microbatches
        schedule = optax.warmup_cosine_decay_schedule(
            0, config.learning_rate, config.steps // 10, config.steps
        )
        self.optimizer = optax.chain(
            optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.1)
        )

        def build(seed: int) -> LanguageModel:
            rngs = nnx.Rngs(jax.random.key(seed))
            return LanguageModel(config, rngs, recipe=recipe, parallel=parallel)

        def start(seed: int) -> State:
            params = nnx.state(build(seed))
            return params, self.optimizer.init(params)

        self.graph, placed = nnx.graphdef(nnx.eval_shape(lambda: build(0))), {}
        if parallel is not None:
            # The moments have the sharding metadata of their parameters.
            specs = nnx.get_partition_spec(jax.eval_shape(start, 0))
            placed["out_shardings"] = jax.tree.map(lambda s: NamedSharding(parallel.mesh, s), specs)
        self.start, self.update = jit(start, **placed), jit(self._update, **placed)
        self.summed_loss = jit(self._summed_loss)

    def _update(self, state: State, windows: jax.Array) -> State:
        """One step, whose microbatches share one quantization of the weights."""
        params, moments = state
        quantized = nnx.merge(self.graph, params).quantize_weights()

        def objective(params: nnx.State, windows: jax.Array) -> jax.Array:
            losses, penalty = nnx.merge(self.graph, params)(windows, quantized)
            return (losses.mean() + penalty) / self.microbatches

        def accumulate(total: nnx.State, windows: jax.Array) -> tuple[nnx.State, None]:
            return jax.tree.map(jnp.add, total, jax.grad(objective)(params, windows)), None

        parts = windows.reshape(self.microbatches, -1, windows.shape[1])
        gradients, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), parts)
        changes, moments = self.optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, changes), moments

    def _summed_loss(self, params: nnx.State, windows: jax.Array, count: int) -> jax.Array:
        model = nnx.merge(self.graph, params)
        losses = model(windows, model.quantize_weights())[0].ravel()
        return losses.sum(where=jnp.arange(len(losses)) < count)

    def train(self, text: Text, seed: int, name: str, saves: ocp.CheckpointManager | None) -> Curve:
        """The held-out loss by step. Each evaluation is saved, and the last save is resumed."""
        (training, held_out), config = text, self.config
        done, state, curve = resume(saves, self.start(seed))
        remaining = range(done + 1, config.steps + 1)
        with tqdm(remaining, name, config.steps, initial=done, mininterval=1) as steps:
            for step in steps:
                rng = np.random.default_rng([seed, step])
                starts = rng.integers(len(training) - config.length, size=config.batch)
                # Waiting keeps the bar honest, and simulated devices in step with one another.
                state = jax.block_until_ready(
                    self.update(state, windows_at(training, starts, config.length))
                )
                if step * EVALUATIONS % config.steps >= EVALUATIONS:
                    continue
                batches = held_out_batches(held_out, config)
                total = sum(float(self.summed_loss(state[0], *batch)) for batch in batches)
                curve[step] = total / (len(held_out) - 1)
                steps.set_postfix_str(f"held-out loss {curve[step]:.4f}", refresh=False)
                if saves:
                    items = ocp.args.StandardSave(state), ocp.args.JsonSave(list(curve.items()))
                    saves.save(step, args=ocp.args.Composite(state=items[0], curve=items[1]))
        return curve


def resume(saves: ocp.CheckpointManager | None, start: State) -> tuple[int, State, Curve]:
    """The last saved step with its state and curve, or step 0 with `start`."""
    if saves is None or (step := saves.latest_step()) is None:
        return 0, start, {}
    wanted = {"state": ocp.args.StandardRestore(start), "curve": ocp.args.JsonRestore()}
    saved = saves.restore(step, args=ocp.args.Composite(**wanted))
    return step, saved.state, dict(saved.curve)


def open_saves(folder: Path, settings: dict[str, object]) -> ocp.CheckpointManager:
    """The checkpoints of a run, which only a run with the same `settings` may resume."""
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    try:
        saves = ocp.CheckpointManager(folder.resolve(), options=options, metadata=settings)
    except OSError as error:
        raise SystemExit(f"Cannot use --checkpoint: {error}") from error
    stored = saves.metadata().custom_metadata or {}
    if changed := [name for name in settings if stored.get(name) != settings[name]]:
        raise SystemExit(
            f"{folder} holds a run with another {' and '.join(changed)}. Give the same options, or "
            "another --checkpoint."
        )
    return saves


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ("o-", "x--"), strict=True):
        axes.plot(list(curve), list(curve.values()), style, label=name)
    axes.set(xlabel="step", ylabel="held-out loss, nats per byte")
    axes.legend()
    figure.savefig(path)


def make_mesh(shape: str, config: Config, microbatch: int, fsdp: bool) -> Mesh:
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*", shape):
        raise SystemExit(f"--mesh is {shape!r}; give two device counts, such as 2x4.")
    data, expert = map(int, shape.split("x"))
    if config.experts % expert or microbatch % (data * expert) or (fsdp and config.width % data):
        raise SystemExit(
            f"--mesh is {shape}; its expert axis must divide the {config.experts} experts, "
            f"its size the microbatch of {microbatch}, and with --fsdp its data axis the "
            f"{config.width} features."
        )
    if jax.config.jax_num_cpu_devices < data * expert:
        jax.config.update("jax_num_cpu_devices", data * expert)
    devices = jax.devices()
    if len(devices) < data * expert:
        raise SystemExit(
            f"--mesh is {shape}, but there are {len(devices)} GPUs. "
            "Set JAX_PLATFORMS=cpu to simulate the mesh."
        )
    return Mesh(np.reshape(devices[: data * expert], (data, expert)), ("data", "expert"))


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--preset", choices=PRESETS, default="cpu", help="the size of the model and the run")
    add("--recipe", choices=[*RECIPES, "none"], default="blockwise")
    for gemm in ("--dgrad", "--wgrad"):
        add(gemm, choices=[*RECIPES, "none"], help="that GEMM's recipe; default: --recipe")
    add("--text", type=Path, metavar="FILE", help="default: the manual that ships with Python")
    add("--encoding", default="utf-8-sig", help="of --text; default: UTF-8")
    add("--steps", type=int, help="default: the preset's")
    add("--seed", type=int, default=0)
    add("--seeds", type=int, default=1, help="how many seeds to run, from --seed on")
    add("--accumulate", type=int, default=1, metavar="N", help="split each batch into N parts")
    add("--checkpoint", type=Path, metavar="FOLDER", help="save there, and resume from there")
    add("--fsdp", action="store_true", help="also split the experts over the data axis of --mesh")
    add("--mesh", metavar="DATAxEXPERT", help="such as 2x4; without GPUs, devices are simulated")
    add("--compare", action="store_true", help="also train unquantized, from the same seed")
    add("--plot", type=Path, metavar="FILE.png", help="--compare, and draw both losses")
    arguments = parser.parse_args(argv)
    arguments.compare |= arguments.plot is not None
    for name, least in (("steps", 1), ("seed", 0), ("seeds", 1), ("accumulate", 1)):
        if (value := getattr(arguments, name)) is not None and value < least:
            parser.error(f"--{name} must be at least {least}, not {value}")
    if (batch := PRESETS[arguments.preset].batch) % arguments.accumulate:
        parser.error(f"--accumulate must divide the batch of {batch}")
    if arguments.fsdp and not arguments.mesh:
        parser.error("--fsdp needs a --mesh")
    if arguments.compare and recipe_of(arguments)[1] == Recipe(None):
        parser.error("a comparison needs a --recipe other than none")
    if arguments.plot and not arguments.plot.parent.is_dir():
        parser.error(f"the folder of --plot {arguments.plot} does not exist")
    return arguments


def recipe_of(arguments: argparse.Namespace) -> tuple[str, Recipe]:
    """The recipe, and a name for it."""
    names = [name or arguments.recipe for name in (None, arguments.dgrad, arguments.wgrad)]
    forward, dgrad, wgrad = (None if name == "none" else name for name in names)
    label = "-".join(names) if len(set(names)) > 1 else forward or "unquantized"
    return label, Recipe(forward, dgrad=dgrad, wgrad=wgrad)


def compare(name: str, quantized: np.ndarray, unquantized: np.ndarray) -> str:
    """How the final losses differ, seed by seed."""
    gaps = quantized / unquantized - 1
    line = f"{name} against unquantized: {gaps.mean():+.2%}"
    if len(gaps) == 1:
        return line
    error, spread = (
        gaps.std(ddof=1) / len(gaps) ** 0.5,
        unquantized.std(ddof=1) / unquantized.mean(),
    )
    return (
        f"{line} over {len(gaps)} seeds, with a standard error of {error:.2%}. The unquantized "
        f"seeds average {unquantized.mean():.4f}, with a standard deviation of {spread:.2%}."
    )


def main(argv: list[str] | None = None) -> dict[str, Curve]:
    """Train, and return the curves of the last seed."""
    arguments, parallel = parse_arguments(argv), None
    config = PRESETS[arguments.preset]
    config = config._replace(steps=arguments.steps or config.steps)
    source = read_text(arguments.text, arguments.encoding) if arguments.text else python_manual()
    text = split_text(source, config)
    if arguments.mesh:
        mesh = make_mesh(
            arguments.mesh, config, config.batch // arguments.accumulate, arguments.fsdp
        )
        fsdp = "data" if arguments.fsdp else ()
        parallel = Parallel(tokens=("data", "expert"), experts="expert", fsdp=fsdp, mesh=mesh)
    settings = {"preset or --steps": list(config), "text": zlib.crc32(source.encode())}
    settings["--accumulate"] = arguments.accumulate
    print(f"Training on {len(text[0]):,} bytes, with {len(text[1]):,} held out.", flush=True)

    recipes = [recipe_of(arguments), *[("unquantized", Recipe(None))] * arguments.compare]
    curves, losses = {}, collections.defaultdict(list)
    for name, recipe in recipes:
        trainer = Trainer(config, recipe, parallel, arguments.accumulate)
        for seed in range(arguments.seed, arguments.seed + arguments.seeds):
            folder = arguments.checkpoint
            saving = open_saves(folder / f"{name}-{seed}", settings) if folder else None
            with saving or contextlib.nullcontext() as saves:
                curves[name] = trainer.train(text, seed, name, saves)
            losses[name].append(loss := curves[name][config.steps])
            device = jax.devices()[0].device_kind
            print(f"{name}: held-out loss {loss:.4f} nats per byte, on {device}", flush=True)
    if arguments.compare:
        print(compare(recipes[0][0], *map(np.array, losses.values())))
    if arguments.plot:
        plot(curves, arguments.plot)
    return curves


if __name__ == "__main__":
    main()
