"""Layers whose weights have adapters. The factors are arrays by name, as the oracle takes them."""

import inputs
import numpy as np
import training
from oracle import F32

from jax_sgmm import LoRA

SUFFIXES = {"w": "", "w_in": "_in", "w_out": "_out"}


def with_factors(rng, arrays, rank, dtype=F32, weights=tuple(SUFFIXES)):
    """`arrays`, and for each of `weights` an adapter that adds about as much as its base."""
    factors = {}
    for name in sorted(arrays.keys() & weights):
        groups, k, n = arrays[name].shape
        a = inputs.normal(rng, (groups, k, rank), dtype, k**-0.5)
        b = inputs.normal(rng, (groups, rank, n), dtype, max(rank, 1) ** -0.5)
        factors |= {f"lora_a{SUFFIXES[name]}": a, f"lora_b{SUFFIXES[name]}": b}
    return arrays | factors


def adapted(layer):
    """`layer`, taking factors by name. A half whose factors are None has no adapter."""

    def weight(base, a, b):
        if isinstance(base, tuple) and a is not None:
            return tuple(map(weight, base, a, b))
        return base if a is None else LoRA(base, a, b)

    def run(**given):
        for name in given.keys() & SUFFIXES:
            a, b = (given.pop(f"lora_{factor}{SUFFIXES[name]}", None) for factor in "ab")
            given[name] = weight(given[name], a, b)
        return layer(**given)

    return run


def with_separate_halves(arrays, gate_rank):
    """`arrays` in which the first `gate_rank` ranks serve only the gate, and the others only up."""
    b = arrays["lora_b_in"].copy()
    width = b.shape[2] // 2
    b[:, :gate_rank, width:] = b[:, gate_rank:, :width] = 0
    return arrays | {"lora_b_in": b}


def split_halves(arrays, gate_rank):
    """Such arrays or their gradients, with all that belongs to `w_in` as `(gate, up)`."""
    gate, up = np.split(arrays["lora_b_in"], 2, axis=2)
    return training.split_halves(arrays) | {
        "lora_a_in": tuple(np.split(arrays["lora_a_in"], [gate_rank], axis=2)),
        "lora_b_in": (gate[:, :gate_rank], up[:, gate_rank:]),
    }
