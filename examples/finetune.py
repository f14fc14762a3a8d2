"""Tune adapters on the frozen, quantized experts of a Granite model, and save them for PEFT.

python examples/finetune.py                                    # on Python's language reference
python examples/finetune.py --text book.txt --recipe mxfp4     # on your text, with 4-bit experts
python examples/generate.py "Chapter 1" --raw --recipe mxfp4 --adapters adapters
"""

import argparse
import dataclasses
import functools
import math
import pydoc_data.topics
from pathlib import Path

import generate
import granite
import jax
import jax.numpy as jnp
import numpy as np
import optax
import text_file
from tqdm import tqdm

from jax_sgmm import LoRA, interop

Adapters = list[dict[str, tuple[jax.Array, jax.Array]]]  # for each layer, a and b of each weight

HELD_OUT_SHARE, HELD_OUT_BATCHES = 0.1, 8


def new_adapters(model: granite.Model, rank: int, key: jax.Array) -> Adapters:
    """As in PEFT, `b` starts at zero, so the model is at first unchanged."""
    keys = iter(jax.random.split(key, 2 * len(model.blocks)))

    def factors(count: int, k: int, n: int) -> tuple[jax.Array, jax.Array]:
        a = jax.random.uniform(next(keys), (count, k, rank), minval=-1) / math.sqrt(k)
        return a, jnp.zeros((count, rank, n))

    layers = [block.experts for block in model.blocks]
    return [{"w_in": factors(*e.w_in.shape), "w_out": factors(*e.w_out.shape)} for e in layers]


def adapted_experts(model: granite.Model, adapters: Adapters) -> list[interop.Experts]:
    def adapt(experts: interop.Experts, factors: dict) -> interop.Experts:
        weights = {name: LoRA(getattr(experts, name), a, b) for name, (a, b) in factors.items()}
        return dataclasses.replace(experts, **weights)

    return [adapt(block.experts, f) for block, f in zip(model.blocks, adapters, strict=True)]


@jax.jit
def loss(adapters: Adapters, model: granite.Model, batch: jax.Array) -> jax.Array:
    """The mean loss of each token of `batch [windows, length + 1]`, given those before it."""
    model = granite.with_experts(model, adapted_experts(model, adapters))

    def logits_of(tokens: jax.Array) -> jax.Array:
        return granite.forward(model, tokens, 0, granite.empty_cache(model, len(tokens)))

    logits = jax.vmap(logits_of)(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def train(
    model: granite.Model, adapters: Adapters, batches: np.ndarray, learning_rate: float
) -> Adapters:
    """One step for each batch. Only the adapters get gradients and an optimizer's state."""
    schedule = optax.cosine_decay_schedule(learning_rate, len(batches))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @functools.partial(jax.jit, donate_argnames=("adapters", "state"))
    def step(
        adapters: Adapters, state: optax.OptState, model: granite.Model, batch: jax.Array
    ) -> tuple[Adapters, optax.OptState, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(adapters, model, batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state, value

    state = optimizer.init(adapters)
    with tqdm(batches, "Tuning", unit="step") as progress:
        for batch in progress:
            adapters, state, value = step(adapters, state, model, batch)
            if not math.isfinite(value):
                raise SystemExit(f"The loss became {value}. Lower --learning-rate.")
            progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    return adapters


def make_batches(tokens: list[int], arguments: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """Random windows of the text to train on, and consecutive ones from its held-out end."""
    batch, window = arguments.batch, arguments.length + 1
    if len(tokens) < 2 * batch * window:
        raise SystemExit(
            f"The text has {len(tokens)} tokens, but needs {2 * batch * window}. Give a longer "
            "--text, or lower --batch or --length."
        )
    count = np.clip(int(HELD_OUT_SHARE * len(tokens) / (batch * window)), 1, HELD_OUT_BATCHES)
    training, held_out = np.split(np.array(tokens, np.int32), [-count * batch * window])
    windows = np.lib.stride_tricks.sliding_window_view(training, window)
    rng = np.random.default_rng(arguments.seed)
    starts = rng.integers(len(windows), size=(arguments.steps, batch))
    return windows[starts], held_out.reshape(count, batch, window)


def tune(model: granite.Model, tokens: list[int], arguments: argparse.Namespace) -> Adapters:
    """Train new adapters, and report the held-out loss before and after."""
    training, held_out = make_batches(tokens, arguments)

    def report(when: str, adapters: Adapters) -> None:
        mean = np.mean([loss(adapters, model, batch) for batch in held_out])
        print(f"Held-out loss {when}: {mean:.4f}", flush=True)

    adapters = new_adapters(model, arguments.rank, jax.random.key(arguments.seed))
    report("before", adapters)
    adapters = train(model, adapters, training, arguments.learning_rate)
    report("after", adapters)
    return adapters


def read_text(path: Path | None, encoding: str) -> str:
    if path is None:
        return "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    return text_file.read_text(path.expanduser(), encoding)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="its end is held out")
    add("--encoding", default="utf-8-sig", help="of --text; default: UTF-8")
    add("--output", type=Path, default="adapters", metavar="FOLDER", help="default: %(default)s")
    add("--model", default=generate.GRANITE, help="a folder or a Hugging Face name")
    add("--recipe", choices=[*generate.RECIPES, "none"], default="blockwise", help="of the experts")
    add("--rank", type=int, default=16, help="default: %(default)s")
    add("--steps", type=int, default=200, help="default: %(default)s")
    add("--batch", type=int, default=8, help="windows in a step; default: %(default)s")
    add("--length", type=int, default=256, help="tokens in a window; default: %(default)s")
    add("--learning-rate", type=float, default=5e-4, help="default: %(default)s")
    add("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    for name in ("rank", "steps", "batch", "length", "learning_rate"):
        if not 0 < getattr(arguments, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if not 0 <= arguments.seed < 2**32:
        parser.error("--seed must be from 0 to 2^32 - 1")
    arguments.recipe = None if arguments.recipe == "none" else arguments.recipe
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    text, output = read_text(arguments.text, arguments.encoding), arguments.output.expanduser()
    try:
        output.mkdir(parents=True, exist_ok=True)  # so that a bad path fails before the training
    except OSError as error:
        raise SystemExit(f"Cannot create --output: {error}") from error
    folder = generate.find_model(arguments.model)
    if output.samefile(folder):
        raise SystemExit("--output is the model's folder. Give the adapters one of their own.")
    model, tokenizer = generate.load(folder, arguments.recipe)
    model = generate.with_tokens(model, arguments.recipe, fp8_tokens=False)

    adapters = tune(model, generate.encode(tokenizer, text, chat=False), arguments)
    interop.save_adapters(output, dict(enumerate(adapted_experts(model, adapters))), base=folder)
    print(f"Saved the adapters in {output}")


if __name__ == "__main__":
    main()
