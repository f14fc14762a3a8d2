"""A step on frozen, quantized experts with any adapters, and its comparison with the oracle."""

from typing import NamedTuple

import adapters
import inputs
import jax
import numpy as np
import oracle
import training
from checks import assert_within
from oracle import BF16

from jax_sgmm import moe_layer


class Step(NamedTuple):
    stored: str  # the weights' format
    recipe: str | None
    rank: int = 0  # with halves, gate's adapter has a third of it, and up's the rest
    halves: bool = False
    activation: str = "swiglu"

    def __repr__(self):
        return "_".join(map(str, self))

    def make_inputs(self, rng, tokens, choices, experts, hidden, inner):
        """What is trained and what is frozen, by name; `dy`; and the values for the oracle."""
        gated = oracle.is_gated(self.activation)
        values, dy, _ = training.layer_inputs(
            rng, tokens, choices, experts, hidden, inner, BF16, gated=gated, bias=False
        )
        # Stored weights are about 0.2, and each adapter should add as much as its base.
        values["x"] = (values["x"] * (5 * hidden**-0.5)).astype(BF16)
        if self.rank:
            values = adapters.with_factors(rng, values, self.rank)
            values["lora_a_in"] *= 0.2 * hidden**0.5
            values["lora_a_out"] *= 0.2 * inner**0.5
            values = (
                adapters.with_separate_halves(values, self.rank // 3) if self.halves else values
            )
        widths = [inner] * 2 if self.halves else [(1 + gated) * inner]
        pairs = [inputs.stored_weights(rng, experts, hidden, n, self.stored) for n in widths]
        w_in, of_w_in = zip(*pairs, strict=True)
        w_out, values["w_out"] = inputs.stored_weights(rng, experts, inner, hidden, self.stored)
        values["w_in"] = np.concatenate(of_w_in, axis=2)
        frozen = {"w_in": w_in if self.halves else w_in[0], "w_out": w_out}
        trained = {name: x for name, x in self._as_given(values).items() if name not in frozen}
        return trained, frozen, dy, values

    def call(self, trained, frozen, dy, ids):
        """The result and the gradients, by name."""
        options = {"recipe": self.recipe, "activation": self.activation, **frozen}

        def layer(**trained):
            return adapters.adapted(moe_layer)(expert_ids=ids, **trained, **options)

        return training.with_gradients(layer)(trained, dy)

    def expected(self, values, dy, ids):
        options = {"recipe": self.recipe, "activation": self.activation, "frozen": True}
        return self._as_given(training.expected_layer(values, dy, ids, **options))

    def check(self, actual, values, dy, ids):
        """The oracle takes the gates' gradient from the outputs, which round otherwise."""
        expected = self.expected(values, dy, ids)
        for name, arrays in actual.items():
            bound = (5e-2 if self.recipe else 1.5e-2) * (3 if name == "gates" else 1)
            pairs = zip(jax.tree.leaves(arrays), jax.tree.leaves(expected[name]), strict=True)
            for array, value in pairs:
                assert_within(array, value, bound, name)

    def _as_given(self, named):
        return adapters.split_halves(named, self.rank // 3) if self.rank and self.halves else named
