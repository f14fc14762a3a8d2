"""How fast `examples/generate.py` decodes at the sizes of Granite 3.1 1B, with random weights.

    python -m benchmarks.generate [--recipe mxfp4 [--fp8-tokens]] [--tokens 256]

It takes those options and `--temperature` from the example, needs the `examples` extra, and
downloads nothing.
"""

import itertools
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.inference import store
from jax_sgmm import interop

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import generate
import granite

HIDDEN, WIDTH, EXPERTS, VOCABULARY = 1024, 512, 32, 49155
CONFIG = granite.Config(
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_experts_per_tok=8,
    rms_norm_eps=1e-6,
    rope_theta=1.5e6,
    attention_multiplier=0.015625,
    embedding_multiplier=12.0,
    residual_multiplier=0.22,
    logits_scaling=6.0,
    eos_token_id=-1,  # no token ends the text
)
PROMPT_TOKENS, ROUNDS = 16, 5


def random_model(recipe: str | None) -> granite.Model:
    """Each layer has weights of its own, so that none is read from a cache."""
    seeds = itertools.count()

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(next(seeds)), shape, jnp.bfloat16) * HIDDEN**-0.5

    def block() -> granite.Block:
        w_in, w_out = normal(EXPERTS, HIDDEN, 2 * WIDTH), normal(EXPERTS, WIDTH, HIDDEN)
        key_rows = HIDDEN // CONFIG.num_attention_heads * CONFIG.num_key_value_heads
        return granite.Block(
            attention_norm=1 + normal(HIDDEN),
            query_key_value=normal(HIDDEN + 2 * key_rows, HIDDEN),
            output=normal(HIDDEN, HIDDEN),
            experts_norm=1 + normal(HIDDEN),
            router=normal(EXPERTS, HIDDEN),
            experts=interop.Experts(store(w_in, recipe), store(w_out, recipe), recipe=recipe),
        )

    blocks = [block() for _ in range(CONFIG.num_hidden_layers)]
    embedding = normal(VOCABULARY, HIDDEN)
    return granite.Model(CONFIG, embedding, blocks, 1 + normal(HIDDEN), embedding)


def tokens_per_second(model: granite.Model, count: int, temperature: float) -> float:
    """The rate at which the host receives tokens, after the first, which waits for the prompt."""
    tokens = generate.generate(model, list(range(PROMPT_TOKENS)), count + 1, temperature)
    times = [time.perf_counter() for _ in tokens]
    return count / (times[-1] - times[0])


def main(argv: list[str] | None = None) -> None:
    arguments = generate.parse_arguments(argv)
    recipe = None if arguments.recipe == "none" else arguments.recipe
    model = generate.with_tokens(random_model(recipe), recipe, arguments.fp8_tokens)
    # The first round compiles.
    _, *rates = (
        tokens_per_second(model, arguments.tokens, arguments.temperature) for _ in range(ROUNDS + 1)
    )
    print(
        f"{statistics.median(rates):.1f} tokens per second on {jax.devices()[0].device_kind} "
        f"(from {min(rates):.1f} to {max(rates):.1f} in {ROUNDS} rounds of {arguments.tokens})"
    )


if __name__ == "__main__":
    main()
