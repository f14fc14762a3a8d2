"""`Experts`, one layer's weights with what it takes to call them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_sgmm._src.api.lora import LoRA, check_factors
from jax_sgmm._src.api.moe import moe_layer
from jax_sgmm._src.api.types import LayerActivation
from jax_sgmm._src.container import Quantized, check_leaves
from jax_sgmm._src.core import checks, groups
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.recipes import RecipeLike

Stack = jax.Array | Quantized
Weight = Stack | LoRA

_LAYER_ARGUMENTS = ("w_in", "w_out", "b_in", "b_out", "activation", "recipe")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Experts:
    """One layer's routed experts, as a pytree. The first six fields are `moe_layer`'s arguments.

    Attributes:
        gates_on_input: Whether a gate multiplies its expert's input, as in Llama 4, in place of
            its output.
        identity_ids: The ids of further experts that have no weights and return their input, as
            in LongCat-Flash.

    Example:
        >>> import jax.numpy as jnp
        >>> from jax_sgmm import interop
        >>> experts = interop.Experts(jnp.ones((2, 4, 8)), jnp.ones((2, 8, 4)), activation="relu")
        >>> experts.count, experts(jnp.ones((1, 4)), [[1]], [[0.5]]).tolist()
        (2, [[16.0, 16.0, 16.0, 16.0]])
    """

    w_in: Weight | tuple[Weight, Weight]
    w_out: Weight
    b_in: jax.Array | tuple[jax.Array, jax.Array] | None = None
    b_out: jax.Array | None = None
    activation: LayerActivation | None = dataclasses.field(
        default="swiglu", metadata={"static": True}
    )
    recipe: RecipeLike = dataclasses.field(default=None, metadata={"static": True})
    gates_on_input: bool = dataclasses.field(default=False, metadata={"static": True})
    identity_ids: range = dataclasses.field(default=range(0), metadata={"static": True})

    @property
    def count(self) -> int:
        """How many experts with weights there are."""
        return self.w_out.shape[-3]

    def __call__(
        self,
        x: ArrayLike,
        expert_ids: ArrayLike | Sequence[Integers],
        gates: ArrayLike,
        **options: Any,
    ) -> jax.Array:
        """The model's result. `options` are keywords of `moe_layer`, and win over the fields."""
        fields = {name: getattr(self, name) for name in _LAYER_ARGUMENTS}
        layer: Callable[..., jax.Array] = functools.partial(moe_layer, **(fields | options))
        if not (self.gates_on_input or self.identity_ids):
            return layer(x, expert_ids, gates)

        tokens, ids, weights = _check_routing(x, expert_ids, gates)
        if self.gates_on_input:
            y = _with_gates_on_input(layer, tokens, ids, weights)
        else:
            y = layer(tokens, ids, weights)
        if self.identity_ids:
            is_identity = (ids >= self.identity_ids.start) & (ids < self.identity_ids.stop)
            share = jnp.where(is_identity, upcast(weights), 0).sum(axis=-1, keepdims=True)
            y = (upcast(y) + upcast(tokens) * share.astype(upcast(y).dtype)).astype(y.dtype)
        return y


Experts.__module__ = "jax_sgmm.interop"  # the name that pickles hold


def weights_of(experts: Experts) -> dict[str, Weight]:
    """The weights by name: `w_in`, or else `gate` and `up`, and then `w_out`."""
    if isinstance(experts.w_in, tuple):
        return {"gate": experts.w_in[0], "up": experts.w_in[1], "w_out": experts.w_out}
    return {"w_in": experts.w_in, "w_out": experts.w_out}


def with_weights(experts: Experts, changes: Mapping[str, Weight]) -> Experts:
    """`experts`, with other weights under some of the names of `weights_of`."""
    weights = {**weights_of(experts), **changes}
    w_in = weights["w_in"] if "w_in" in weights else (weights["gate"], weights["up"])
    return dataclasses.replace(experts, w_in=w_in, w_out=weights["w_out"])


def adapters_of(experts: Experts) -> dict[str, LoRA]:
    """Those of `weights_of` that have an adapter."""
    return {name: w for name, w in weights_of(experts).items() if isinstance(w, LoRA)}


def base_of(weight: Weight) -> Stack:
    """The weight without any adapter."""
    return checks.unwrap(weight.base) if isinstance(weight, LoRA) else weight


def check_experts(argument: str, experts: Experts) -> Experts:
    """`experts`, with each field unboxed and checked, and with a pair `(gate, up)` as a tuple."""
    if not isinstance(experts, Experts):
        kind = type(experts).__name__
        remedy = "; pass moe.to_experts()" if hasattr(experts, "to_experts") else ""
        raise TypeError(f"{argument} must be an interop.Experts, but was {kind}{remedy}")
    has_halves, fields = checks.is_halves(checks.unwrap(experts.w_in)), dict(vars(experts))
    for field in ("w_in", "w_out", "b_in", "b_out"):
        name, value = f"{argument}.{field}", checks.unwrap(fields[field])
        check = _check_weight if field.startswith("w_") else _check_bias
        if has_halves and field.endswith("_in") and isinstance(value, tuple | list):
            fields[field] = tuple(check(name, checks.unwrap(half)) for half in value)
        elif value is not None:
            fields[field] = check(name, value)
    return dataclasses.replace(experts, **fields)


def _check_weight(name: str, weight: object) -> Weight:
    if not isinstance(weight, LoRA):
        return _check_stack(name, weight)
    base = _check_stack(f"{name}.base", base_of(weight))
    return LoRA(base, *check_factors(name, weight, base.shape, checks.FLOATS_AND_DOUBLE))


def _check_stack(name: str, value: object) -> Stack:
    if isinstance(value, Quantized):
        checks.check_rank(name, value.shape, "[G, K, N]")
        check_leaves(name, value)
        return value
    array = checks.typed_array(name, value, checks.FLOATS_AND_DOUBLE)
    checks.check_rank(name, array.shape, "[G, K, N]")
    return array


def _check_bias(name: str, value: object) -> jax.Array:
    bias = checks.typed_array(name, value, checks.FLOATS_AND_DOUBLE)
    checks.check_rank(name, bias.shape, "[G, N]")
    return bias


def _check_routing(
    x: ArrayLike, expert_ids: ArrayLike | Sequence[Integers], gates: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The arguments as arrays whose shapes agree, so that nothing broadcasts by mistake."""
    tokens = checks.typed_array("x", x, checks.FLOATS_AND_DOUBLE)
    weights = checks.typed_array("gates", gates, checks.FLOATS_AND_DOUBLE)
    ids = groups.integers("expert_ids", expert_ids)
    if tokens.ndim == 0 or ids.ndim == 0:
        raise ValueError("x must be [..., H] and expert_ids [..., k], but one is a scalar")
    expected = (*tokens.shape[:-1], ids.shape[-1])
    checks.check_shape("expert_ids", ids.shape, expected, "for the tokens in x")
    checks.check_shape("gates", weights.shape, ids.shape, "like expert_ids")
    ids = groups.clip_to_int32(ids, -1, checks.MAX_DIMENSION)
    return jnp.asarray(tokens), jnp.asarray(ids), jnp.asarray(weights)


def _with_gates_on_input(
    layer: Callable[..., jax.Array], tokens: jax.Array, ids: jax.Array, gates: jax.Array
) -> jax.Array:
    """Each of a token's k choices becomes a token of its own, scaled by its gate."""
    wide = upcast(tokens)[..., None, :]
    scaled = (wide * gates[..., None].astype(wide.dtype)).astype(tokens.dtype)
    results = layer(scaled, ids[..., None], jnp.ones_like(gates)[..., None])
    return upcast(results).sum(axis=-2).astype(results.dtype)
