"""What describes one call of a layer: its options, its arrays and where its rows come from."""

import dataclasses
from typing import NamedTuple, Protocol

import jax

from jax_sgmm._src.core.activations import Activation
from jax_sgmm._src.core.formats import BF16
from jax_sgmm._src.core.operands import Operand, swap_axes_if
from jax_sgmm._src.core.recipes import TrainingFormats
from jax_sgmm._src.core.routes import Routes
from jax_sgmm._src.core.specs import Shards

# For each hop of an exchange, the send buffer of its all-to-all, or None if it is an all-gather.
Slots = tuple[Routes | None, ...]


class Exchange(Protocol):
    """How tokens travel to the experts of other devices, and how their results return."""

    def send(self, x: jax.Array, slots: Slots) -> jax.Array | Operand:
        """What this device receives of the tokens `x` of all devices."""

    def collect(self, results: jax.Array, slots: Slots) -> jax.Array:
        """For each of this device's tokens, the sum of its `results` on all devices."""

    def finish(self, gradients: "Arrays") -> "Arrays":
        """The same gradients, as they leave the backward pass."""


class Layer(NamedTuple):
    """The static options of a layer."""

    name: str  # how its checkpoint names start
    activation: Activation | None
    formats: TrainingFormats | None
    # `batch.py` sets this to the size of a `vmap` whose members each need their own group scales.
    batch: int = 1
    # The rest is set by `parallel/`.
    exchange: Exchange | None = None
    window: int | None = None  # how many of the sorted rows this call takes, if not all
    shards: Shards = Shards()  # the mesh axes that the up projection's scales span
    # `x` is float16 that was cast to float32. The layer computes in float16, but returns `y` and
    # `dx` in float32, so that partial results cannot overflow before they are added.
    widened: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """One stack of weights: the arrays that its gradients go to, and any quantized copies."""

    master: jax.Array | None  # [G, K, N], or if `transposed`, [G, N, K]
    bias: jax.Array | None
    forward: Operand | None = None  # the right operand of the forward GEMM, if it was given
    dgrad: Operand | None = None
    lora_a: jax.Array | None = None  # [G, K, r] and [G, r, N], if the weight is a `LoRA`
    lora_b: jax.Array | None = None
    # The user passed a `Quantized`, which is multiplied as it is and never quantized again.
    frozen: bool = dataclasses.field(default=False, metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    # As `Layer.widened`, for `master` and its gradient.
    widened: bool = dataclasses.field(default=False, metadata={"static": True})
    # `master` is float32 that stands for its cast to bfloat16. The quantizer rounds it as it reads,
    # and wgrad writes float32, so no pass only casts.
    rounds_to_bf16: bool = dataclasses.field(default=False, metadata={"static": True})

    def rounded(self) -> "Weights":
        """The same weights, after any cast that `rounds_to_bf16` puts off."""
        if not self.rounds_to_bf16 or self.master is None:
            return self
        return dataclasses.replace(self, master=self.master.astype(BF16), rounds_to_bf16=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """G, K and N."""
        if self.forward is None:
            assert self.master is not None
            return swap_axes_if(self.transposed, self.master.shape)
        count, n, k = self.forward.data.shape
        return count, k, n


Projection = tuple[Weights, ...]  # one weight, (gate, up), or none for a projection left out


class Arrays(NamedTuple):
    """What a layer can be differentiated with respect to.

    `grouped_dense` has no down projection. Around a user's activation a layer is two calls, of
    which each has one projection. What passes between them has a row for each choice.
    """

    x: jax.Array
    router_weights: jax.Array | None  # [T, k]: the public API's `gates`
    up: Projection
    down: Projection

    @property
    def experts(self) -> int:
        return (self.up or self.down)[0].shape[0]


class Routing(NamedTuple):
    """Which expert each row of `x` goes to: by `bounds` if they are sorted, or else by `ids`."""

    bounds: jax.Array | None = None  # [G, 2]
    ids: jax.Array | None = None  # [T, k]; with `Layer.batch`, `expert * batch + member`
    first_row: jax.Array | None = None  # where `Layer.window` starts
    slots: Slots = ()  # which tokens `Layer.exchange` sends where


def has_adapters(projection: Projection) -> bool:
    """Whether one of its weights is a `LoRA`."""
    return any(weights.lora_a is not None for weights in projection)


def joins_halves(layer: Layer, up: Projection) -> bool:
    """Whether one weight holds the gate's columns and then up's."""
    return len(up) == 1 and layer.activation is not None and layer.activation.gated


def hidden_width(layer: Layer, arrays: Arrays) -> int:
    """The number of columns after the activation."""
    if not arrays.up:
        return arrays.x.shape[1]
    return arrays.up[0].shape[2] // (2 if joins_halves(layer, arrays.up) else 1)
