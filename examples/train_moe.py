"""Train a small byte-level mixture-of-experts language model, with its experts in FP8.

python examples/train_moe.py                                  # under two minutes on a CPU
python examples/train_moe.py --preset gpu --plot loss.png     # FP8 against unquantized
python examples/train_moe.py --mesh 2x2 --text book.txt       # data x expert parallel
"""

import argparse
import collections
import functools
import pydoc_data.topics
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import jax_sgmm
from jax_sgmm.backends import cuda
from jax_sgmm.recipes import RECIPES


class Config(NamedTuple):
    width: int
    expert_width: int
    experts: int
    top_k: int
    layers: int
    batch: int
    length: int
    steps: int
    learning_rate: float


PRESETS = {
    "cpu": Config(128, 128, 8, 2, layers=2, batch=16, length=64, steps=600, learning_rate=4e-3),
    "gpu": Config(256, 256, 16, 2, layers=3, batch=32, length=128, steps=300, learning_rate=2e-3),
}
VOCABULARY = 256
CONVOLUTION_WIDTH = 4
BALANCE_WEIGHT = 0.01
EVALUATIONS = 10
MAX_HELD_OUT_BYTES = 2**17
TOKENS, EXPERTS = P(("data", "expert")), P("expert")

# Tuning the model's few dense products would take XLA longer than the whole run.
jit = functools.partial(
    jax.jit, compiler_options={"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
)

ExpertLayer = Callable[..., jax.Array]
Curve = dict[int, float]


def expert_layer(recipe: str | None, mesh: Mesh | None) -> ExpertLayer:
    """`moe_layer`, on one device or with each device of a mesh holding some of the experts."""
    if mesh is None:
        return functools.partial(jax_sgmm.moe_layer, recipe=recipe)
    return jax.shard_map(
        functools.partial(jax_sgmm.moe_layer, recipe=recipe, axis_name="expert"),
        mesh=mesh,
        in_specs=(TOKENS, TOKENS, TOKENS, EXPERTS, EXPERTS),
        out_specs=TOKENS,
    )


class MixtureOfExperts(nnx.Module):
    """SwiGLU experts behind a learned top-k router."""

    def __init__(self, config: Config, rngs: nnx.Rngs):
        experts, width, hidden = config.experts, config.width, config.expert_width
        init = nnx.initializers.lecun_normal(batch_axis=0)
        self.top_k = config.top_k
        self.router = nnx.Linear(width, experts, use_bias=False, rngs=rngs)
        self.w_in = nnx.Param(init(rngs.params(), (experts, width, 2 * hidden)))
        self.w_out = nnx.Param(init(rngs.params(), (experts, hidden, width)))

    def __call__(self, x: jax.Array, layer: ExpertLayer) -> tuple[jax.Array, jax.Array]:
        """The experts' output, and a penalty that is least when all are equally busy."""
        tokens = x.reshape(-1, x.shape[-1])
        probabilities = jax.nn.softmax(self.router(tokens))
        gates, expert_ids = jax.lax.top_k(probabilities, self.top_k)
        w_in, w_out = self.w_in[...].astype(jnp.bfloat16), self.w_out[...].astype(jnp.bfloat16)
        y = layer(tokens.astype(jnp.bfloat16), expert_ids, gates, w_in, w_out)
        load = jax.nn.one_hot(expert_ids, len(w_in)).mean((0, 1))
        return y.reshape(x.shape), len(w_in) * jnp.sum(load * probabilities.mean(0))


class Block(nnx.Module):
    """A causal convolution mixes positions, which leaves nearly all the learning to the experts."""

    def __init__(self, config: Config, rngs: nnx.Rngs):
        shape = (CONVOLUTION_WIDTH, config.width)
        self.taps = nnx.Param(nnx.initializers.normal(0.5)(rngs.params(), shape))
        self.norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.moe = MixtureOfExperts(config, rngs)

    def __call__(self, x: jax.Array, layer: ExpertLayer) -> tuple[jax.Array, jax.Array]:
        past = jnp.pad(x, ((0, 0), (CONVOLUTION_WIDTH - 1, 0), (0, 0)))
        mixed = sum(tap * past[:, i : i + x.shape[1]] for i, tap in enumerate(self.taps[...]))
        y, imbalance = self.moe(self.norm(x + mixed), layer)
        return x + y, imbalance


class LanguageModel(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs):
        self.embed = nnx.Embed(VOCABULARY, config.width, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.head = nnx.Linear(config.width, VOCABULARY, rngs=rngs)

    def __call__(self, windows: jax.Array, layer: ExpertLayer) -> tuple[jax.Array, jax.Array]:
        """The loss on each byte of `windows` but the first, and the routers' penalty."""
        x, penalty = self.embed(windows[:, :-1]), 0
        for block in self.blocks:
            x, imbalance = block(x, layer)
            penalty += BALANCE_WEIGHT * imbalance
        logits = self.head(self.norm(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]), penalty


def python_manual() -> str:
    """The text behind `help()`, without the repeats that would leak into the held-out part."""
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    return "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))


def split_text(text: str, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Bytes to train on, and the last tenth held out."""
    data = np.frombuffer(text.encode(), np.uint8)
    if len(data) < (least := 2 * config.length):
        raise SystemExit(f"The text has {len(data)} bytes; give --text at least {least}.")
    held_out = min(len(data) // 10, MAX_HELD_OUT_BYTES)
    return data[:-held_out], data[-held_out:]


def windows_at(data: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    return data.take(starts[:, None] + np.arange(length + 1), mode="clip").astype(np.int32)


def held_out_batches(data: np.ndarray, config: Config) -> Iterator[tuple[np.ndarray, int]]:
    """Batches that cover `data` in order, each with its count of real predictions."""
    size = config.batch * config.length
    for start in range(0, len(data) - 1, size):
        starts = np.arange(start, start + size, config.length)
        yield windows_at(data, starts, config.length), min(size, len(data) - 1 - start)


def spread_over(mesh: Mesh, state: object) -> object:
    """Split the stacks of expert weights, and their optimizer state, and replicate the rest."""
    specs = jax.tree.map(lambda leaf: EXPERTS if leaf.ndim == 3 else P(), state)
    return jax.device_put(state, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def train(
    model: LanguageModel,
    recipe: str | None,
    text: tuple[np.ndarray, np.ndarray],
    config: Config,
    mesh: Mesh | None,
    seed: int,
) -> Curve:
    """Train a copy of `model`, and return its held-out loss by step."""
    (training, held_out), layer = text, expert_layer(recipe, mesh)
    graph, params = nnx.split(model)
    schedule = optax.warmup_cosine_decay_schedule(
        0, config.learning_rate, config.steps // 10, config.steps
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.1))
    state = params, jit(optimizer.init)(params)
    if mesh is not None:
        state = spread_over(mesh, state)

    def objective(params: nnx.State, windows: jax.Array) -> jax.Array:
        losses, penalty = nnx.merge(graph, params)(windows, layer)
        return losses.mean() + penalty

    @jit
    def update(params: nnx.State, moments: optax.OptState, windows: jax.Array) -> tuple:
        changes, moments = optimizer.update(jax.grad(objective)(params, windows), moments, params)
        return optax.apply_updates(params, changes), moments

    @jit
    def summed_loss(params: nnx.State, windows: jax.Array, count: int) -> jax.Array:
        losses = nnx.merge(graph, params)(windows, layer)[0].ravel()
        return losses.sum(where=jnp.arange(len(losses)) < count)

    rng, curve = np.random.default_rng(seed), {}
    with tqdm(range(1, config.steps + 1), desc=recipe or "unquantized", mininterval=1) as steps:
        for step in steps:
            starts = rng.integers(len(training) - config.length, size=config.batch)
            # Waiting keeps the bar honest, and simulated devices in step with one another.
            state = jax.block_until_ready(
                update(*state, windows_at(training, starts, config.length))
            )
            if step * EVALUATIONS % config.steps < EVALUATIONS:
                batches = held_out_batches(held_out, config)
                total = sum(float(summed_loss(state[0], *batch)) for batch in batches)
                curve[step] = total / (len(held_out) - 1)
                steps.set_postfix_str(f"held-out loss {curve[step]:.4f}", refresh=False)
    return curve


def describe_backend(launches: collections.Counter) -> str:
    if not launches:
        return f"plain XLA on the {jax.default_backend().upper()}"
    return f"the CUDA kernels ({', '.join(sorted(launches))})"


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ("o-", "x--"), strict=True):
        axes.plot(list(curve), list(curve.values()), style, label=name)
    axes.set(xlabel="step", ylabel="held-out loss, nats per byte")
    axes.legend()
    figure.savefig(path)


def make_mesh(shape: str, config: Config) -> Mesh:
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*", shape):
        raise SystemExit(f"--mesh is {shape!r}; give two device counts, such as 2x4.")
    data, expert = map(int, shape.split("x"))
    if config.experts % expert or config.batch % (data * expert):
        raise SystemExit(
            f"--mesh is {shape}; its expert axis must divide the {config.experts} experts, "
            f"and its size the batch of {config.batch}."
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


def read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding=encoding)
    except OSError as error:
        raise SystemExit(f"Cannot read --text: {error}") from error
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"Cannot decode {path}: {error}. Give its --encoding.") from error


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--preset", choices=PRESETS, default="cpu", help="the size of the model and the run")
    add("--recipe", choices=[*RECIPES, "none"], default="blockwise")
    add("--text", type=Path, metavar="FILE", help="default: the manual that ships with Python")
    add("--encoding", default="utf-8-sig", help="of --text; default: UTF-8")
    add("--steps", type=int, help="default: the preset's")
    add("--seed", type=int, default=0)
    add("--mesh", metavar="DATAxEXPERT", help="such as 2x4; without GPUs, devices are simulated")
    add("--compare", action="store_true", help="also train unquantized, from the same seed")
    add("--plot", type=Path, metavar="FILE.png", help="--compare, and draw both losses")
    arguments = parser.parse_args(argv)
    arguments.compare |= arguments.plot is not None
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")
    if arguments.compare and arguments.recipe == "none":
        parser.error("a comparison needs a --recipe other than none")
    if arguments.plot and not arguments.plot.parent.is_dir():
        parser.error(f"the folder of --plot {arguments.plot} does not exist")
    return arguments


def main(argv: list[str] | None = None) -> dict[str, Curve]:
    arguments = parse_arguments(argv)
    config = PRESETS[arguments.preset]
    config = config._replace(steps=arguments.steps or config.steps)
    source = read_text(arguments.text, arguments.encoding) if arguments.text else python_manual()
    text = split_text(source, config)
    mesh = make_mesh(arguments.mesh, config) if arguments.mesh else None
    model = jit(lambda key: LanguageModel(config, nnx.Rngs(key)))(jax.random.key(arguments.seed))
    print(f"Training on {len(text[0]):,} bytes, with {len(text[1]):,} held out.", flush=True)

    recipe = None if arguments.recipe == "none" else arguments.recipe
    curves = {}
    for choice in (recipe, None) if arguments.compare else (recipe,):
        name, before = choice or "unquantized", collections.Counter(cuda.launch_counts())
        curves[name] = train(model, choice, text, config, mesh, arguments.seed)
        backend = describe_backend(collections.Counter(cuda.launch_counts()) - before)
        loss = curves[name][config.steps]
        print(f"{name}: held-out loss {loss:.4f} nats per byte, served by {backend}", flush=True)
    if arguments.compare:
        quantized, unquantized = (curve[config.steps] for curve in curves.values())
        print(f"{recipe} against unquantized: {quantized / unquantized - 1:+.2%}")
    if arguments.plot:
        plot(curves, arguments.plot)
    return curves


if __name__ == "__main__":
    main()
