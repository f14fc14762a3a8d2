"""A marker that raises `SlowPathWarning` for a backward pass on several devices."""

import warnings
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_sgmm._src.core.warning import SlowPathWarning
from jax_sgmm._src.transforms.primitive import partitioner_decides

_marker_p = Primitive("jax_sgmm_slow_path")


def _lower(ctx: Any, value: Any, *, message: str) -> list[Any]:
    # Only now is a mesh known that `in_shardings` alone names.
    if partitioner_decides(ctx):
        warnings.warn(message, SlowPathWarning, stacklevel=2)
    return [value]


_marker_p.def_impl(lambda x, message: x)
_marker_p.def_abstract_eval(lambda x, message: x)
ad.deflinear2(_marker_p, lambda dy, _, message: [dy])
batching.defvectorized(_marker_p)
mlir.register_lowering(_marker_p, _lower)


def warn_in_training(result: jax.Array, message: str) -> jax.Array:
    """`result`, whose gradient warns if its program spans several devices."""
    marked = jax.custom_vjp(lambda y: y)
    marked.defvjp(lambda y: (y, None), lambda _, dy: (_marker_p.bind(dy, message=message),))
    return marked(result)
