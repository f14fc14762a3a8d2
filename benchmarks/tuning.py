"""A layer on frozen experts, with or without adapters."""

import math
from typing import Any

import jax

import jax_sgmm as sg
from benchmarks.inference import store

RANK = 16
Factors = tuple[jax.Array, jax.Array]


def prepare(stored: str, adapted: bool, *inputs: jax.Array) -> tuple[Any, ...]:
    """The tokens, gates and adapters, which get gradients, then `dy`, then the rest."""
    x, gates, *weights, dy, ids = inputs
    adapters = [_factors(w) for w in weights if adapted]
    if adapted:  # each base lacks what its adapter adds, so a lost adapter fails the check
        weights = [w - a @ b for w, (a, b) in zip(weights, adapters, strict=True)]
    return x, gates, adapters, dy, (ids, [store(w, stored) for w in weights])


def layer(x: jax.Array, gates: jax.Array, adapters: list[Factors], frozen: Any) -> jax.Array:
    ids, weights = frozen
    if adapters:
        weights = [sg.LoRA(base, *pair) for base, pair in zip(weights, adapters, strict=True)]
    return sg.moe_layer(x, ids, gates, *weights)


def _factors(w: jax.Array) -> Factors:
    """Random factors whose product is half the size of `w`, which has a variance of 1 / K."""
    return w[..., :RANK], w[:, -RANK:] * math.sqrt(w.shape[1] / RANK) / 2
