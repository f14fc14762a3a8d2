"""Errors in place of gradients that would be silently zero, or would corrupt quantized weights."""

from collections.abc import Iterable

import jax
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero

from jax_sgmm._src.core.meshes import Tree

NO_GRADIENT_FOR_QUANTIZED = (
    "cannot differentiate with respect to the data or scales of a Quantized. Keep it out of the "
    "differentiated arguments and of the optimizer's parameters, and pass it as an argument of its "
    "own, or hold it in an nnx.Variable that is no nnx.Param: even a zero update turns E8M0 scales "
    "into NaN. To train, differentiate with respect to the unquantized array, through "
    "grouped_dense or quantize(differentiable=True)."
)


def refuse_as_parameters(parts: Iterable[object]) -> None:
    """Raise if the data or a scale is an argument that `jax.grad` or `jax.vjp` differentiates.

    Behind `stop_gradient`, `constant` sees nothing wrong. Yet the optimizer would get a gradient
    for each part: a zero in E8M0 is NaN, and weight decay shrinks the parts of any format.
    """
    if any(map(_is_differentiated_argument, parts)):
        raise TypeError(NO_GRADIENT_FOR_QUANTIZED)


def _is_differentiated_argument(leaf: object) -> bool:
    # JAX has no public test for this. Its tracers for reverse mode have a `tangent`, whose `parent`
    # is the equation that computed it, or None for an argument. Computed values are let through,
    # since operations such as `optimization_barrier` give even a constant a tangent of zeros.
    if not (isinstance(leaf, Tracer) and hasattr(type(leaf), "tangent")):
        return False
    return hasattr(type(leaf.tangent), "parent") and leaf.tangent.parent is None


def constant(tree: Tree, message: str = NO_GRADIENT_FOR_QUANTIZED) -> Tree:
    """Return `tree`, but raise `message` if it is differentiated."""

    def refuse(primals: tuple[Tree], tangents: tuple[Tree]) -> tuple[Tree, Tree]:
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


def _refuse_cotangent(_: None, cotangent: jax.Array | SymbolicZero) -> tuple[None, None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None
    raise TypeError(
        "cannot differentiate through the data or scales of a Quantized, even with "
        "differentiable=True. Use its .dequantize(), or apply jax.lax.stop_gradient to the part."
    )


rounded_from.defvjp(lambda part, _: (part.value, None), _refuse_cotangent, symbolic_zeros=True)
