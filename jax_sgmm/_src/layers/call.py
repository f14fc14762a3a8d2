"""All that a layer's plan may depend on."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.formats import F16, F32, unweighted_dtype
from jax_sgmm._src.core.recipes import TrainingFormats
from jax_sgmm._src.core.specs import Shards
from jax_sgmm._src.layers.layer import Arrays, Layer, Routing, hidden_width


class Wanted(NamedTuple):
    """The type of each gradient that the backward pass must give, and None for the others."""

    x: ShapedArray | None = None
    router_weights: ShapedArray | None = None
    w_in: tuple[ShapedArray | None, ...] = ()  # for each weight of the up projection
    b_in: tuple[ShapedArray | None, ...] = ()
    w_out: ShapedArray | None = None
    b_out: ShapedArray | None = None
    lora_a_in: tuple[ShapedArray | None, ...] = ()
    lora_b_in: tuple[ShapedArray | None, ...] = ()
    lora_a_out: ShapedArray | None = None
    lora_b_out: ShapedArray | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, types in self._asdict().items() if jax.tree.leaves(types)]

    @property
    def needs_dh(self) -> bool:
        """Whether `dy` has to go back through the down projection."""
        return bool({*self.names} - {"w_out", "b_out", "lora_a_out", "lora_b_out"})

    @property
    def needs_x(self) -> bool:
        """Whether a wgrad reads the up projection's input."""
        return any(self.w_in + self.lora_a_in)

    @property
    def needs_hidden(self) -> bool:
        """Whether a wgrad reads the hidden rows."""
        return bool(self.w_out or self.lora_a_out)


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a layer, with types in place of its arrays."""

    layer: Layer
    arrays: Arrays
    wanted: Wanted
    rows: int  # how many sorted rows the GEMMs take, dead ones included
    choices: int | None  # k, or None if the rows arrive sorted
    is_partitioned: bool  # the arrays lie on a mesh, outside `shard_map`
    may_be_split: bool  # and that mesh may cut them
    capability: int | None  # of the GPU, or None if the program must run on any
    obstacle: str | None  # why the CUDA kernels cannot serve it

    @classmethod
    def of(cls, layer: Layer, arrays: Arrays, routing: Routing, wanted: Wanted) -> "Call":
        ids = routing.ids
        return cls(
            layer,
            jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays),
            wanted,
            rows=len(arrays.x) if ids is None else layer.window or ids.size,
            choices=None if ids is None else ids.shape[1],
            is_partitioned=meshes.is_partitioned(arrays),
            may_be_split=meshes.may_be_split(arrays),
            capability=cuda.target_capability(),
            obstacle=cuda.obstacle([leaf.dtype for leaf in jax.tree.leaves(arrays)]),
        )

    @property
    def dtype(self) -> np.dtype:
        """That of the tokens and of the rows between the GEMMs."""
        return self.arrays.x.dtype

    @property
    def result_dtype(self) -> np.dtype:
        return F32 if self.layer.widened and self.arrays.down else self.dtype

    @property
    def dh_dtype(self) -> np.dtype:
        """That of `dy`'s products with the down projection, which lack the router weights."""
        return self.dtype if self.arrays.router_weights is None else unweighted_dtype(self.dtype)

    @property
    def width(self) -> int:
        return hidden_width(self.layer, self.arrays)

    @property
    def formats(self) -> TrainingFormats | None:
        """The formats to which the layer quantizes operands ahead of their GEMMs.

        It is None where a mesh cuts an operand or its scales. The shards' columnwise tiles, put end
        to end, are not the tiles of the whole matrix. So each GEMM then quantizes its own operands.
        """
        return None if self.may_be_split or any(self.layer.shards) else self.layer.formats

    @property
    def repeats_tokens(self) -> bool:
        """Whether each token becomes several quantized rows."""
        return self.formats is not None and (self.choices or 0) > 1

    @property
    def has_smaller_tokens(self) -> bool:
        """Whether the tokens take no more memory than the sorted rows that wgrad reads."""
        is_plain = not (self.layer.formats and self.layer.formats.wgrad)
        has_every_row = self.choices is not None and self.layer.window is None
        return self.repeats_tokens or (is_plain and has_every_row)

    def shards_of(self, is_down: bool) -> Shards:
        """Those of a projection's GEMMs. The up projection's N is the down projection's K."""
        shards = self.layer.shards
        return Shards(shards.m, k=shards.n) if is_down else shards


def narrowed(layer: Layer, arrays: Arrays) -> Arrays:
    """`arrays` with those in float16 again that `parallel/` widened."""

    def projection(weights: tuple) -> tuple:
        return tuple(
            dataclasses.replace(w, master=w.master.astype(F16)) if w.widened else w for w in weights
        )

    x = arrays.x.astype(F16) if layer.widened else arrays.x
    return Arrays(x, arrays.router_weights, projection(arrays.up), projection(arrays.down))
