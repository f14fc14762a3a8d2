"""Stream a Granite mixture-of-experts model's answer to a prompt.

python examples/generate.py "Why is the sky blue?"             # downloads 2.7 GB once
python examples/generate.py "Once upon a time" --raw --recipe nvfp4 --model path/to/folder
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import granite
import huggingface_hub
import numpy as np
import safetensors
from tokenizers import CompiledTokenizer, Tokenizer

RECIPES = ("blockwise", "rowwise", "tensorwise", "mxfp8", "mxfp4", "nvfp4")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BEFORE_PROMPT = "<|start_of_role|>user<|end_of_role|>"
AFTER_PROMPT = "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
PREFILL_TOKENS = 512  # in one call, which bounds the memory of a long prompt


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


def encode(tokenizer: CompiledTokenizer, prompt: str, chat: bool) -> list[int]:
    """The prompt's tokens. A marker such as `<|end_of_text|>` in it stays text."""
    tokens = list(tokenizer.encode(prompt, encode_special_tokens=True).ids)
    if not chat or tokenizer.token_to_id("<|start_of_role|>") is None:
        return tokens
    return [*tokenizer.encode(BEFORE_PROMPT).ids, *tokens, *tokenizer.encode(AFTER_PROMPT).ids]


def generate(
    model: granite.Model, prompt: list[int], count: int, temperature: float = 0, seed: int = 0
) -> Iterator[int]:
    """Up to `count` tokens after `prompt`."""
    cache, rng = granite.empty_cache(model, len(prompt) + count), np.random.default_rng(seed)
    for start in range(0, len(prompt), PREFILL_TOKENS):
        logits = granite.forward(model, prompt[start : start + PREFILL_TOKENS], start, cache)
    for position in itertools.count(len(prompt)):
        scores = np.asarray(logits)[-1]
        token = int(
            np.argmax(
                scores + temperature * rng.gumbel(size=len(scores)) if temperature else scores
            )
        )
        if token == model.config.eos_token_id:
            return
        yield token
        if position + 1 == len(prompt) + count:
            return
        logits = granite.forward(model, [token], position, cache)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompt", nargs="?", default="What is a mixture of experts?")
    add("--model", default=GRANITE, help="a folder or a Hugging Face name; default: %(default)s")
    add("--recipe", choices=[*RECIPES, "none"], default="blockwise", help="of the experts")
    add("--tokens", type=int, default=128, help="the most to generate; default: %(default)s")
    add("--temperature", type=float, default=0, help="default: 0, the likeliest token")
    add("--seed", type=int, default=0)
    add("--raw", action="store_true", help="continue the prompt, and do not answer it as a chat")
    arguments = parser.parse_args(argv)
    if arguments.tokens < 1 or arguments.seed < 0 or not arguments.temperature >= 0:
        parser.error("--tokens must be at least 1, and --temperature and --seed at least 0")
    if not arguments.prompt:
        parser.error("the prompt is empty")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    recipe = None if arguments.recipe == "none" else arguments.recipe
    model, tokenizer = load(find_model(arguments.model), recipe)
    prompt = encode(tokenizer, arguments.prompt, chat=not arguments.raw)
    text, times = tokenizer.decode_stream(), []
    for token in generate(model, prompt, arguments.tokens, arguments.temperature, arguments.seed):
        print(text.step(token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    # The first two tokens wait for compilation.
    speed = (
        f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens per second" if times[2:] else ""
    )
    print(f"{len(times)} tokens{speed}", file=sys.stderr)


if __name__ == "__main__":
    main()
