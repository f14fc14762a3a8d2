"""What `MoE` returns beside its result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_sgmm._src.core import checks, groups


class Load(NamedTuple):
    """How evenly one call used the experts."""

    balance_loss: jax.Array
    counts: jax.Array  # int32 [E]


class Routing(NamedTuple):
    """The router's view of tokens `[..., H]`."""

    logits: jax.Array  # float32 [..., E]
    expert_ids: jax.Array  # int32 [..., k]
    gates: jax.Array  # float32 [..., k]


def checked_routing(routing: Routing, tokens: jax.Array, experts: int) -> Routing:
    """`routing` as arrays that fit the tokens, with -1 for each id that names no routed expert."""
    if not isinstance(routing, tuple | list) or len(routing) != len(Routing._fields):
        raise TypeError("routing must be the (logits, expert_ids, gates) that moe.route returns")
    logits = checks.typed_array("routing.logits", routing[0], checks.FLOATS_AND_DOUBLE)
    ids = groups.integers("routing.expert_ids", routing[1])
    gates = checks.typed_array("routing.gates", routing[2], checks.FLOATS_AND_DOUBLE)
    leading, why = tokens.shape[:-1], f"for x {tokens.shape}"
    checks.check_shape("routing.logits", logits.shape, (*leading, experts), why)
    k = ids.shape[-1] if ids.ndim else 1
    checks.check_shape("routing.expert_ids", ids.shape, (*leading, k), why)
    checks.check_shape("routing.gates", gates.shape, ids.shape, "like its expert_ids")
    ids = groups.clip_to_int32(ids, -1, experts)
    return Routing(jnp.asarray(logits), jnp.where(ids < experts, ids, -1), jnp.asarray(gates))
