"""Activations of public models that the kernels lack, and that XLA runs between the projections.

Each maps rows `[M, C]` to hidden rows. A gated one finds the gate in the first half of a row and
the up projection in the second. They are frozen dataclasses so that `jit` can compare them and
`pickle` can store them. Pickles hold their names, so do not move or rename them.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_sgmm._src.core.activation_math import upcast


def _gate_and_up(rows: jax.Array) -> list[jax.Array]:
    return jnp.split(upcast(rows), 2, axis=-1)


@dataclasses.dataclass(frozen=True)
class ExactGELU:
    """GELU with the error function. The kernels' "gelu" and "geglu" approximate it with tanh."""

    gated: bool

    def __call__(self, rows: jax.Array) -> jax.Array:
        if not self.gated:
            return jax.nn.gelu(upcast(rows), approximate=False)
        gate, up = _gate_and_up(rows)
        return jax.nn.gelu(gate, approximate=False) * up


@dataclasses.dataclass(frozen=True)
class SwiGLUClampedAfter:
    """Step-3.5's SwiGLU, which clamps the gate after the SiLU and not before it."""

    limit: float

    def __call__(self, rows: jax.Array) -> jax.Array:
        gate, up = _gate_and_up(rows)
        return jnp.minimum(jax.nn.silu(gate), self.limit) * jnp.clip(up, -self.limit, self.limit)


@dataclasses.dataclass(frozen=True)
class SoftcappedSwiGLU:
    """Inkling 2's SwiGLU, whose two linear factors are each bounded by a scaled tanh."""

    gate_cap: float
    up_cap: float

    def __call__(self, rows: jax.Array) -> jax.Array:
        gate, up = _gate_and_up(rows)
        capped_gate = self.gate_cap * jnp.tanh(gate / self.gate_cap)
        capped_up = self.up_cap * jnp.tanh(up / self.up_cap)
        return capped_gate * jax.nn.sigmoid(gate) * capped_up
