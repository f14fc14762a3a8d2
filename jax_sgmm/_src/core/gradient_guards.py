"""Errors in place of gradients that would be silently zero, or would corrupt quantized weights."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import primitives

from jax_sgmm._src.core.meshes import Tree

NO_GRADIENT_FOR_QUANTIZED = (
    "cannot differentiate with respect to the data or scales of a Quantized. Keep it out of the "
    "differentiated arguments and of the optimizer's parameters, and pass it as an argument of its "
    "own, or hold it in an nnx.Variable that is no nnx.Param: even a zero update turns E8M0 scales "
    "into NaN. To train, differentiate with respect to the unquantized array, through "
    "grouped_dense or quantize(differentiable=True)."
)
NO_UPDATE_FOR_QUANTIZED = (
    "cannot add an update to the data or scales of a Quantized: even zeros turn E8M0 scales into "
    "NaN. Keep it out of the optimizer's parameters, and pass it to the step as an argument of its "
    "own. For arithmetic on its value, call .dequantize()."
)


def refuse_as_parameters(parts: Iterable[object]) -> None:
    """Raise if the data and scales of a `Quantized` are being differentiated or updated.

    Behind `stop_gradient`, `constant` sees nothing wrong. Yet the optimizer would update each part:
    a zero in E8M0 is NaN, and weight decay shrinks the parts of any format. JAX has no public way
    to ask where a tracer came from, so the two tests below read its attributes.
    """
    for part in parts:
        if not isinstance(part, Tracer):
            continue
        if _is_differentiated_argument(part):
            raise TypeError(NO_GRADIENT_FOR_QUANTIZED)
        if _is_sum_of_narrow_floats(part):
            raise TypeError(NO_UPDATE_FOR_QUANTIZED)


def _is_differentiated_argument(tracer: Tracer) -> bool:
    # A tracer of reverse mode has a `tangent`, whose `parent` is the equation that computed it, or
    # None for an argument. Computed values are let through, since operations such as
    # `optimization_barrier` give even a constant a tangent of zeros.
    if not hasattr(type(tracer), "tangent"):
        return False
    return hasattr(type(tracer.tangent), "parent") and tracer.tangent.parent is None


def _is_sum_of_narrow_floats(tracer: Tracer) -> bool:
    """Whether `jit` traced it as `parameter + update` in FP8 or FP4, which no quantizer does."""
    equation = tracer.parent if hasattr(type(tracer), "parent") else None
    if equation is None or equation.primitive not in (primitives.add_p, primitives.sub_p):
        return False
    return tracer.dtype.itemsize == 1 and jnp.issubdtype(tracer.dtype, jnp.floating)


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
