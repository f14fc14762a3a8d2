"""Stream a Granite mixture-of-experts model's answer to a prompt.

python examples/generate.py "Why is the sky blue?"             # downloads 2.7 GB once
python examples/generate.py "Once upon a time" --raw --model path/to/folder
python examples/generate.py --recipe mxfp4 --fp8-tokens        # 4-bit weights, and FP8 tokens
python examples/generate.py --adapters adapters                # those that finetune.py saved
"""

import argparse
import functools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import granite
import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors
from tokenizers import CompiledTokenizer, Tokenizer

from jax_sgmm import LoRA, interop

FOUR_BITS = ("mxfp4", "nvfp4")
RECIPES = ("blockwise", "rowwise", "tensorwise", "mxfp8", *FOUR_BITS)
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BEFORE_PROMPT = "<|start_of_role|>user<|end_of_role|>"
AFTER_PROMPT = "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
PREFILL_TOKENS = 512  # in one call, which bounds the memory of a long prompt
# The host takes longer to launch a call than a GPU takes for a token, so a call decodes several.
STEPS_PER_CALL = {"gpu": 8}

State = tuple[jax.Array, jax.Array, granite.Cache]  # the last token, its position, and the cache


def find_model(name: str) -> Path:
    """The folder of that name, or else the model's download."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
        )
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"--model {name} is no folder, and cannot be downloaded: {error}"
        ) from error


def load(folder: Path, recipe: str | None) -> tuple[granite.Model, CompiledTokenizer]:
    try:
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        return granite.load(folder, recipe), tokenizer.compile()
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise SystemExit(f"Cannot load {folder}: {error}") from error


def with_adapters(model: granite.Model, folder: Path) -> granite.Model:
    """The model, with the adapters of a PEFT folder on its experts."""
    try:
        layers = [interop.load_adapters(b.experts, folder, i) for i, b in enumerate(model.blocks)]
        with safetensors.safe_open(folder / "adapter_model.safetensors", "numpy") as file:
            names = file.keys()
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load --adapters {folder}: {error}") from error
    applied = tuple(f"base_model.model.model.layers.{i}." for i in range(len(layers)))
    if others := [name for name in names if not name.startswith(applied) or "experts." not in name]:
        raise SystemExit(f"--adapters has {others[0]}, which adapts no expert of this model")

    def narrowed(weight: object) -> object:
        """The layer would cast the factors to the tokens' dtype in every step."""
        if not isinstance(weight, LoRA):
            return weight
        return LoRA(weight.base, weight.a.astype(jnp.bfloat16), weight.b.astype(jnp.bfloat16))

    layers = jax.tree.map(narrowed, layers, is_leaf=lambda node: isinstance(node, LoRA))
    return granite.with_experts(model, layers)


def encode(tokenizer: CompiledTokenizer, prompt: str, chat: bool) -> list[int]:
    """The prompt's tokens. A marker such as `<|end_of_text|>` in it stays text."""
    tokens = list(tokenizer.encode(prompt, encode_special_tokens=True).ids)
    if not chat or tokenizer.token_to_id("<|start_of_role|>") is None:
        return tokens
    return [*tokenizer.encode(BEFORE_PROMPT).ids, *tokens, *tokenizer.encode(AFTER_PROMPT).ids]


@functools.partial(jax.jit, static_argnames="temperature")
def sample(logits: jax.Array, position: jax.Array, key: jax.Array, temperature: float) -> jax.Array:
    """The token `[1]` at `position`, which follows the last row of `logits`."""
    if not temperature:
        return logits[-1:].argmax(axis=1)
    noise = jax.random.gumbel(jax.random.fold_in(key, position), logits[-1:].shape)
    return (logits[-1:] + temperature * noise).argmax(axis=1)


@functools.partial(jax.jit, static_argnames=("steps", "temperature"), donate_argnames="state")
def decode(
    model: granite.Model, state: State, key: jax.Array, steps: int, temperature: float
) -> tuple[State, jax.Array]:
    """The state after `steps` more tokens, and those tokens, from one program on the device."""

    def step(state: State, _: None) -> tuple[State, jax.Array]:
        token, position, cache = state
        logits = granite.forward(model, token, position, cache)
        token = sample(logits, position + 1, key, temperature)
        return (token, position + 1, cache), token[0]

    return jax.lax.scan(step, state, length=steps)


def generate(
    model: granite.Model, prompt: list[int], count: int, temperature: float = 0, seed: int = 0
) -> Iterator[int]:
    """Up to `count` tokens after `prompt`."""
    steps = STEPS_PER_CALL.get(jax.default_backend(), 1)
    cache, key = granite.empty_cache(model, len(prompt) + count + steps), jax.random.key(seed)
    for start in range(0, len(prompt), PREFILL_TOKENS):
        logits = granite.forward(model, prompt[start : start + PREFILL_TOKENS], start, cache)
    position = jnp.int32(len(prompt))
    following = sample(logits, position, key, temperature)
    state = following.copy(), position, cache
    while count > 0:
        tokens, wanted = following, count
        count -= len(tokens)
        # The next call starts before the host waits for these tokens, so the device is never idle.
        if count > 0:
            state, following = decode(model, state, key, steps, temperature)
        for token in tokens.tolist()[:wanted]:
            if token == model.config.eos_token_id:
                return
            yield token


def with_tokens(model: granite.Model, recipe: str | None, fp8_tokens: bool) -> granite.Model:
    """4-bit weights take unquantized tokens, which is the more accurate, or on request FP8 ones."""
    if recipe not in FOUR_BITS:
        return model
    return granite.with_token_recipe(model, "blockwise" if fp8_tokens else None)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompt", nargs="?", default="What is a mixture of experts?")
    add("--model", default=GRANITE, help="a folder or a Hugging Face name; default: %(default)s")
    add("--recipe", choices=[*RECIPES, "none"], default="blockwise", help="of the experts")
    add("--fp8-tokens", action="store_true", help="for 4-bit weights, in place of BF16 tokens")
    add("--adapters", type=Path, metavar="FOLDER", help="PEFT adapters of the experts")
    add("--tokens", type=int, default=128, help="the most to generate; default: %(default)s")
    add("--temperature", type=float, default=0, help="default: 0, the likeliest token")
    add("--seed", type=int, default=0)
    add("--raw", action="store_true", help="continue the prompt, and do not answer it as a chat")
    arguments = parser.parse_args(argv)
    if arguments.tokens < 1 or not arguments.temperature >= 0:
        parser.error("--tokens must be at least 1, and --temperature at least 0")
    if not 0 <= arguments.seed < 2**32:
        parser.error("--seed must be from 0 to 2^32 - 1")
    if arguments.fp8_tokens and arguments.recipe not in FOUR_BITS:
        parser.error("--fp8-tokens goes with --recipe mxfp4 or nvfp4")
    if not arguments.prompt:
        parser.error("the prompt is empty")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    recipe = None if arguments.recipe == "none" else arguments.recipe
    model, tokenizer = load(find_model(arguments.model), recipe)
    model = with_tokens(model, recipe, arguments.fp8_tokens)
    if arguments.adapters:
        model = with_adapters(model, arguments.adapters.expanduser())
    prompt = encode(tokenizer, arguments.prompt, chat=not arguments.raw)
    text, times = tokenizer.decode_stream(), []
    for token in generate(model, prompt, arguments.tokens, arguments.temperature, arguments.seed):
        print(text.step(token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    # The first token waits for compilation.
    speed = (
        f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens per second" if times[1:] else ""
    )
    print(f"{len(times)} tokens{speed}", file=sys.stderr)


if __name__ == "__main__":
    main()
