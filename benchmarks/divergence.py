"""How far each recipe moves Granite's predictions from float32's, over 512 tokens of English.

    python -m benchmarks.divergence [FOLDER OR NAME]

It needs the `examples` extra, and runs on a CPU too.
"""

import dataclasses
import pydoc_data.topics
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_sgmm._src.core.recipes import RECIPES

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import generate
import granite

TOKENS = 512
# The prose on Python's data model that ships with it.
TEXT = " ".join(
    pydoc_data.topics.topics["objects"].split() + pydoc_data.topics.topics["execmodel"].split()
)


def log_probabilities(model: granite.Model, tokens: list[int], dtype: np.dtype) -> np.ndarray:
    logits = granite.forward(model, tokens, 0, granite.empty_cache(model, len(tokens), dtype))
    return np.asarray(jax.nn.log_softmax(logits))


def with_unquantized_tokens(model: granite.Model) -> granite.Model:
    blocks = [b._replace(experts=dataclasses.replace(b.experts, recipe=None)) for b in model.blocks]
    return model._replace(blocks=blocks)


def main(name: str = generate.GRANITE) -> None:
    folder = generate.find_model(name)
    model, tokenizer = generate.load(folder, None)
    tokens = generate.encode(tokenizer, TEXT, chat=False)[:TOKENS]
    with jax.default_matmul_precision("highest"):
        exact = log_probabilities(model, tokens, jnp.float32)

    def divergence(model: granite.Model) -> str:
        gaps = exact - log_probabilities(model, tokens, jnp.bfloat16)
        return f"{(np.exp(exact) * gaps).sum(axis=1).mean():.4f}"

    print("| recipe | mean KL divergence | with BF16 tokens |\n| --- | --- | --- |")
    print(f"| `None` | {divergence(model)} | |", flush=True)
    for recipe in RECIPES:
        model = granite.load(folder, recipe)
        both = divergence(model), divergence(with_unquantized_tokens(model))
        print(f"| `{recipe}` | {' | '.join(both)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
