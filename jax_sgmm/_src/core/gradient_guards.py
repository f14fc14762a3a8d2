"""Errors in place of gradients that would be silently zero."""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jax_sgmm._src.core.meshes import Tree

NO_GRADIENT_FOR_QUANTIZED = (
    "cannot differentiate with respect to the data or scales of a Quantized. Keep it out of the "
    "differentiated arguments and of the optimizer's parameters, and pass it as an argument of its "
    "own: even a zero update turns E8M0 scales into NaN. To train, differentiate with respect to "
    "the unquantized array, through grouped_dense or quantize(differentiable=True)."
)


def constant(tree: Tree, message: str = NO_GRADIENT_FOR_QUANTIZED) -> Tree:
    """Return `tree`, but raise `message` if it is differentiated."""

    def refuse(primals: Any, tangents: Any) -> Any:
        if all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents)):
            return primals[0], tangents[0]
        raise TypeError(message)

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(refuse, symbolic_zeros=True)
    return identity(tree)


@jax.custom_vjp
def rounded_from(part: jax.Array, source: jax.Array) -> jax.Array:
    """`part`, which raises if a gradient has to pass through it to `source`.

    Unlike with `constant`, a differentiated function may still look at it, or log it.
    """
    return part


def _refuse_cotangent(_: None, cotangent: Any) -> tuple[None, None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None
    raise TypeError(
        "cannot differentiate through the data or scales of a Quantized, even with "
        "differentiable=True. Use its .dequantize(), or apply jax.lax.stop_gradient to the part."
    )


rounded_from.defvjp(lambda part, _: (part.value, None), _refuse_cotangent, symbolic_zeros=True)
