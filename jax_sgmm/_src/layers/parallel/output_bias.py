"""Adding `b_out` on each token's own device, after the experts' results have returned."""

import jax
import jax.numpy as jnp

from jax_sgmm._src import ops
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.formats import F32
from jax_sgmm._src.core.specs import DispatchInputs, QuantizeSpec
from jax_sgmm._src.layers.backward import dot_with_biases

Choices = tuple[jax.Array, jax.Array, jax.Array]  # the biases, the ids and the router weights


def add_output_bias(
    y: jax.Array, bias: jax.Array, ids: jax.Array, router_weights: jax.Array
) -> jax.Array:
    """`y` plus the weighted sum of each token's biases. `bias` has those of all experts.

    Only chosen biases are read, so a NaN stays with the tokens of its own expert.
    """
    ids = jnp.where((ids >= 0) & (ids < len(bias)), ids, -1)
    return _add(*meshes.vary_together((y, (bias, ids, router_weights))))


@jax.custom_vjp
def _add(y: jax.Array, choices: Choices) -> jax.Array:
    return (y.astype(F32) + ops.combine(*choices, F32)).astype(y.dtype)


def _add_backward(choices: Choices, dy: jax.Array) -> tuple[jax.Array, tuple]:
    """The transpose of a gather would add with atomics, so this sums the rows sorted by expert."""
    bias, ids, router_weights = choices
    inputs = DispatchInputs(dy, *ops.sort_by_expert(ids, len(bias)), router_weights)
    dbias = ops.dispatch(inputs, QuantizeSpec(dbias=True, zero_padding=False)).dbias
    assert dbias is not None
    drouter_weights = dot_with_biases(dy, bias, ids).astype(router_weights.dtype)
    return dy, (dbias.astype(bias.dtype), None, drouter_weights)


_add.defvjp(lambda y, choices: (_add.fun(y, choices), choices), _add_backward)
