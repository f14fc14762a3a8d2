"""Markers that raise `SlowPathWarning` at lowering, when the devices are known."""

import math
import warnings
from collections.abc import Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core.recipes import TrainingFormats
from jax_sgmm._src.core.warning import SlowPathWarning
from jax_sgmm._src.transforms.primitive import partitioner_decides

NO_LAYOUT = (
    "moe_layer does not know how to split this training step, so each device sorts and moves the "
    "rows of all devices. Say how with parallel=jax_sgmm.Parallel(tokens=..., experts=...), under "
    "jax.set_mesh or with its mesh=."
)


def _marker(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x, message: x)
    primitive.def_abstract_eval(lambda x, message: x)
    mlir.register_lowering(primitive, lambda ctx, value, message: [value])
    return primitive


def _warn(_: mlir.LoweringRuleContext, value: mlir.ir.Value, *, message: str) -> list:
    warnings.warn(message, SlowPathWarning, stacklevel=2)
    return [value]


_on_mesh_p = _marker("jax_sgmm_slow_on_mesh")
ad.deflinear2(_on_mesh_p, lambda dy, _, message: [dy])
batching.defvectorized(_on_mesh_p)
mlir.register_lowering(
    _on_mesh_p,
    lambda ctx, value, message: (
        _warn(ctx, value, message=message) if partitioner_decides(ctx) else [value]
    ),
)

# A derivative or a batch is no longer a decode step, and drops this marker.
_in_decode_p = _marker("jax_sgmm_slow_in_decode")
ad.primitive_jvps[_in_decode_p] = lambda primals, tangents, message: (*primals, *tangents)
batching.fancy_primitive_batchers[_in_decode_p] = lambda _, args, axes, message: (*args, *axes)
mlir.register_lowering(_in_decode_p, _warn, platform="cuda")


def warn_in_training(result: jax.Array, message: str) -> jax.Array:
    """`result`, whose gradient warns if its program spans several devices."""
    marked = jax.custom_vjp(lambda y: y)
    marked.defvjp(lambda y: (y, None), lambda _, dy: (_on_mesh_p.bind(dy, message=message),))
    return marked(result)


def warn_if_decode_quantizes(
    result: jax.Array, formats: TrainingFormats | None, rows: int, plain: Sequence[tuple[int, ...]]
) -> jax.Array:
    """`result`, which warns on a GPU if a decode step quantizes weights of the `plain` shapes."""
    is_large = sum(map(math.prod, plain)) >= cuda.ELEMENTS_THAT_OUTLAST_A_LAUNCH
    if not (formats and formats.forward and is_large and cuda.is_decode(rows, plain[0][0])):
        return result
    message = (
        f"With recipe={formats.name!r}, this call quantizes all of its weights for only {rows} "
        "rows, which takes longer than multiplying them. Pass recipe=None, or quantize the weights "
        "once with quantize(w, recipe, axis=-2) and pass those."
    )
    return _in_decode_p.bind(result, message=message)
