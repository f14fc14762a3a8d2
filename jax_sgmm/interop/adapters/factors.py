"""An adapter's factors on the host, and the tensors in which PEFT keeps those of a stack."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_sgmm._src.api.lora import LoRA
from jax_sgmm._src.core.formats import F32
from jax_sgmm.interop.experts import Weight

KEY_PREFIX = "base_model.model."  # what PEFT puts before the name of a module


class Factors(NamedTuple):
    """The update `a @ b`, in float32. A rank of 0 stands for no adapter."""

    a: np.ndarray  # [G, K, r]
    b: np.ndarray  # [G, r, N]

    @classmethod
    def none(cls, count: int, k: int, n: int) -> "Factors":
        return cls(np.zeros((count, k, 0), F32), np.zeros((count, 0, n), F32))

    @classmethod
    def of(cls, weight: Weight) -> "Factors":
        if isinstance(weight, LoRA):
            return cls(np.asarray(weight.a, F32), np.asarray(weight.b, F32))
        return cls.none(*weight.shape)

    @classmethod
    def from_peft(cls, lora_a: np.ndarray, lora_b: np.ndarray, count: int) -> "Factors":
        """The inverse of `to_peft`."""
        a = lora_a.reshape(count, -1, lora_a.shape[1]).mT
        return cls(a.astype(F32), lora_b.reshape(len(lora_b), -1, count).T.astype(F32))

    def to_peft(self) -> tuple[np.ndarray, np.ndarray]:
        """`lora_A` and `lora_B`, as PEFT's `ParamWrapper` reads them.

        Rank j of expert g is row `g * r + j` of `lora_A [G * r, K]`, but column `j * G + g` of
        `lora_B [N, r * G]`. With one expert they are those of a `torch.nn.Linear`.
        """
        lora_a = self.a.mT.reshape(-1, self.a.shape[1])
        lora_b = self.b.T.reshape(self.b.shape[2], -1)
        return np.ascontiguousarray(lora_a), np.ascontiguousarray(lora_b)

    @property
    def rank(self) -> int:
        return self.a.shape[2]

    def transposed(self) -> "Factors":
        """The factors of the transposed update."""
        return Factors(self.b.mT, self.a.mT)

    def columns(self, index: slice | np.ndarray) -> "Factors":
        """The update of some outputs."""
        return Factors(self.a, self.b[:, :, index])

    def padded(self, before: int, after: int) -> "Factors":
        """The same update, with further ranks of zeros."""
        a = np.pad(self.a, ((0, 0), (0, 0), (before, after)))
        return Factors(a, np.pad(self.b, ((0, 0), (before, after), (0, 0))))


def join(gate: Factors, up: Factors) -> Factors:
    """One adapter for the gate's outputs and then up's. Unless they share `a`, the ranks add."""
    if np.array_equal(gate.a, up.a):
        return Factors(gate.a, np.concatenate([gate.b, up.b], axis=2))
    gate, up = gate.padded(0, up.rank), up.padded(gate.rank, 0)
    return Factors(gate.a + up.a, np.concatenate([gate.b, up.b], axis=2))


def split(joined: Factors) -> tuple[Factors, Factors]:
    """The inverse of `join`. A half drops the ranks that only the other half uses."""
    width = joined.b.shape[2] // 2
    gate, up = joined.columns(slice(width)), joined.columns(slice(width, None))
    in_gate, in_up = (half.b.any(axis=(0, 2)) for half in (gate, up))
    of_gate, of_up = in_gate | ~in_up, in_up | ~in_gate
    return (
        Factors(gate.a[:, :, of_gate], gate.b[:, of_gate]),
        Factors(up.a[:, :, of_up], up.b[:, of_up]),
    )


def stack(experts: Sequence[Factors]) -> Factors:
    """The adapters of single experts as one, of the largest rank among them."""
    rank = max(expert.rank for expert in experts)
    a, b = zip(*(expert.padded(0, rank - expert.rank) for expert in experts), strict=True)
    return Factors(np.concatenate(a), np.concatenate(b))
