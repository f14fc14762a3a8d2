"""A small byte-level language model around `jax_sgmm.nnx.MoE`, and the text that it reads."""

import pydoc_data.topics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jax_sgmm import Parallel, Recipe
from jax_sgmm.nnx import MoE

VOCABULARY = 256
CONVOLUTION_WIDTH = 4
BALANCE_WEIGHT = 0.01
MAX_HELD_OUT_BYTES = 2**17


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


class Block(nnx.Module):
    """A causal convolution mixes positions, which leaves nearly all the learning to the experts."""

    def __init__(self, config: Config, rngs: nnx.Rngs, recipe: Recipe, parallel: Parallel | None):
        shape, sizes = (CONVOLUTION_WIDTH, config.width), config[:4]
        self.taps = nnx.Param(nnx.initializers.normal(0.5)(rngs.params(), shape))
        self.norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.moe = MoE(
            *sizes, normalize=False, dtype=jnp.bfloat16, rngs=rngs, recipe=recipe, parallel=parallel
        )

    def __call__(self, x: jax.Array, w_quantized: Sequence) -> tuple[jax.Array, jax.Array]:
        past = jnp.pad(x, ((0, 0), (CONVOLUTION_WIDTH - 1, 0), (0, 0)))
        mixed = sum(tap * past[:, i : i + x.shape[1]] for i, tap in enumerate(self.taps[...]))
        y, load = self.moe(self.norm(x + mixed), w_quantized=w_quantized)
        return x + y, load.balance_loss


class LanguageModel(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs, recipe: Recipe, parallel: Parallel | None):
        self.embed = nnx.Embed(VOCABULARY, config.width, rngs=rngs)
        self.blocks = nnx.List(
            [Block(config, rngs, recipe, parallel) for _ in range(config.layers)]
        )
        self.norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.head = nnx.Linear(config.width, VOCABULARY, rngs=rngs)

    def quantize_weights(self) -> list[Sequence]:
        return [block.moe.quantize_weights() for block in self.blocks]

    def __call__(
        self, windows: jax.Array, quantized: list[Sequence]
    ) -> tuple[jax.Array, jax.Array]:
        """The loss on each byte of `windows` but the first, and the routers' penalty."""
        # A lookup's gradient would add in no fixed order on a GPU.
        x, penalty = jax.nn.one_hot(windows[:, :-1], VOCABULARY) @ self.embed.embedding[...], 0
        for block, w_quantized in zip(self.blocks, quantized, strict=True):
            x, imbalance = block(x, w_quantized)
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
