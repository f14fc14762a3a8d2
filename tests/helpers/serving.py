"""A layer that is served: its stored weights, its call, and its comparison with the oracle."""

from typing import NamedTuple

import inputs
import numpy as np
import oracle
from checks import assert_equal, assert_within
from oracle import F32, F64

from jax_sgmm import moe_layer

# Of the stored weights' values, so that tokens can make up for it.
TYPICAL_WEIGHT = {None: 1, "nvfp4": 0.25}


class Layer(NamedTuple):
    stored: str | None  # the weights' format; None for the dtype of the tokens
    recipe: str | None
    dtype: np.dtype
    activation: str | None
    halves: bool = False
    bias: bool = False

    def __repr__(self):
        flags = ["halves"] * bool(self.halves) + ["bias"] * bool(self.bias)
        return "_".join(map(str, (*self[:4], *flags)))

    def make_inputs(self, rng, tokens, choices, experts, hidden, inner):
        """The layer's arrays by name, and their values as the oracle takes them."""
        parts = 2 if oracle.is_gated(self.activation) else 1
        split = self.halves and parts == 2
        size = hidden**-0.5 / TYPICAL_WEIGHT.get(self.stored, 0.2)
        given = {
            "x": inputs.normal(rng, (tokens, hidden), self.dtype, size),
            "gates": rng.uniform(-1, 1, (tokens, choices)).astype(F32),
        }
        values = dict(given)
        widths = [inner] * 2 if split else [parts * inner]
        weights, of_weights = zip(
            *(self._weight(rng, experts, hidden, n) for n in widths), strict=True
        )
        given["w_in"], values["w_in"] = (
            weights if split else weights[0],
            np.concatenate(of_weights, 2),
        )
        given["w_out"], values["w_out"] = self._weight(rng, experts, inner, hidden)
        if self.bias:
            for name, width in (("b_in", parts * inner), ("b_out", hidden)):
                given[name] = values[name] = inputs.normal(rng, (experts, width), self.dtype, 0.5)
            given["b_in"] = tuple(np.split(values["b_in"], 2, 1)) if split else values["b_in"]
        return given, values

    def _weight(self, rng, experts, k, n):
        if self.stored:
            return inputs.stored_weights(rng, experts, k, n, self.stored)
        weight = inputs.normal(rng, (experts, k, n), self.dtype)
        return weight, weight.astype(F64)

    def call(self, given, ids):
        return moe_layer(expert_ids=ids, **given, recipe=self.recipe, activation=self.activation)

    def expected(self, values, ids):
        options = {"recipe": self.recipe, "activation": self.activation, "frozen": True}
        return oracle.layer(expert_ids=ids, **values, **options)[0]

    def check(self, actual, values, ids):
        """Token by token. A hidden element that rounds the other way may cost a few percent."""
        assert actual.dtype == self.dtype
        expected = self.expected(values, ids)
        assert_within(actual, expected, 2e-2 if self.recipe else 8e-3)
        unrouted = ~((ids >= 0) & (ids < len(values["w_in"]))).any(axis=1)
        assert_equal(actual[unrouted], 0)
        typical = np.linalg.norm(expected) / np.sqrt(max((~unrouted).sum(), 1))
        errors = np.linalg.norm(actual.astype(F64) - expected, axis=1)
        assert (errors <= 0.1 * typical).all(), f"token {errors.argmax()} is off"
