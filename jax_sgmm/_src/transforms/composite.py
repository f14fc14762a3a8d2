"""A primitive that stands for a function of other operations, and has a faster way for some uses.

The function is its definition: it gives the result's type and every derivative, and runs on a CPU
and wherever the arrays are split over a mesh.

Each derivative traces the function anew. A `custom_vjp` with symbolic zeros needs that: in a jaxpr
that `jit` has cached, JAX would pair all of its backward passes with the last forward pass.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_sgmm._src import backends
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.transforms.primitive import lower_on_shard, partitioner_decides

Result = TypeVar("Result")

_composite_p = Primitive("jax_sgmm_composite")
_composite_p.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class _Definition:
    name: str
    tree: Any = dataclasses.field(repr=False)
    function: Callable = dataclasses.field(repr=False)
    kernels: Callable | None = dataclasses.field(repr=False)
    batch: Callable | None = dataclasses.field(repr=False)
    beside_batch: Callable | None = dataclasses.field(repr=False)

    def on_leaves(self, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.function(*self.tree.unflatten(leaves)))


def composite(
    name: str,
    function: Callable[..., Result],
    *args: Any,
    kernels: Callable[..., Result | None] | None = None,
    batch: Callable[..., Result | None] | None = None,
    beside_batch: Callable[[Axes], Callable[..., Result]] | None = None,
) -> Result:
    """`function(*args)`. Either shortcut may return None, to leave a call to `function`.

    Args:
        function: It may not close over a traced array.
        kernels: Takes one GPU's `args`, and gives the same result from the CUDA backend.
        batch: Gives the result under `vmap`, batch first. It takes a pytree that says which leaves
            of `args` have the batch as their first axis, and then `args`.
        beside_batch: Takes the mesh axes that split the batch of a `vmap`, and gives a `function`
            that does not use them.
    """
    if kernels and meshes.is_partitioned(args):
        return jax.named_call(function, name=name)(*args)
    tree: Any
    leaves, tree = jax.tree.flatten(meshes.vary_together(args) if kernels else args)
    make_jaxpr: Any = jax.make_jaxpr  # whose overloads do not know its keywords
    jaxpr, types = make_jaxpr(lambda *flat: function(*tree.unflatten(flat)), return_shape=True)(
        *leaves
    )
    definition = _Definition(name, tree, function, kernels, batch, beside_batch)
    with jax.named_scope(name):
        results = _composite_p.bind(*leaves, jaxpr=jaxpr, definition=definition)
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _run_eagerly(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_composite_p.bind, **params))(*leaves)


def _jvp(leaves: Any, tangents: Any, *, jaxpr: ClosedJaxpr, definition: _Definition) -> Any:
    moving = {i: dot for i, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)}

    def function(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return definition.on_leaves(*(moved.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(function, ({i: leaves[i] for i in moving},), (moving,))


def _batch(data: Any, leaves: Any, axes: Any, **params: Any) -> Any:
    mapped, definition = [axis is not None for axis in axes], params["definition"]
    # A collective, which is an effect, may name the axis of this `vmap`.
    is_pure = not params["jaxpr"].effects
    if is_pure and not any(mapped):
        results = _composite_p.bind(*leaves, **params)
        return results, [None] * len(results)
    pairs = zip(leaves, axes, strict=True)
    leaves = [leaf if axis is None else jax.numpy.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    results, tree, spmd_name = None, definition.tree, data.spmd_name
    if spmd_name and set(spmd_name) <= set(meshes.mesh_of(leaves).manual_axes):
        # Inside `shard_map` the batch is local, and only a cast adds up its devices' gradients.
        leaves, spmd_name = meshes.vary_together(leaves), None
    if definition.batch and is_pure and not spmd_name and not meshes.is_partitioned(leaves):
        results = definition.batch(tree.unflatten(mapped), *tree.unflatten(leaves))
    if results is None:
        if definition.beside_batch and (busy := spmd_name or data.explicit_mesh_axis):
            definition = dataclasses.replace(definition, function=definition.beside_batch(busy))
        if batch_axes := data.explicit_mesh_axis:
            shared = functools.partial(meshes.whole_over, batch_axes)
            leaves = [x if has else shared(x) for x, has in zip(leaves, mapped, strict=True)]
        in_axes = [0 if has else None for has in mapped]
        options = {"axis_name": data.name, "axis_size": data.size, "spmd_axis_name": spmd_name}
        each_member = jax.vmap(definition.on_leaves, in_axes, **options)
        results = composite(definition.name, each_member, *leaves)
    results = jax.tree.leaves(results)
    return results, [0] * len(results)


def _lower(
    platform: str, ctx: Any, *values: Any, jaxpr: ClosedJaxpr, definition: _Definition
) -> Any:
    def with_kernels(*leaves: jax.Array) -> list[jax.Array]:
        assert definition.kernels is not None
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            results = definition.kernels(*definition.tree.unflatten(leaves))
        if results is None:
            raise _DeclinedError
        return jax.tree.leaves(results)

    arrays = [*ctx.avals_in, *ctx.avals_out]
    if (
        definition.kernels
        and not partitioner_decides(ctx)
        and all(array.size for array in arrays)
        and backends.select(platform, [array.dtype for array in arrays]) is backends.cuda
    ):
        try:
            return lower_on_shard(with_kernels, ctx, ctx.avals_in, values)
        except _DeclinedError:
            pass
    return mlir.lower_fun(jaxpr_as_fun(jaxpr))(ctx, *values)


class _DeclinedError(Exception):
    """Ends the tracing of kernels that do not serve a call."""


def _has_high_types(*_: Any, jaxpr: ClosedJaxpr, **__: Any) -> bool:
    """Whether JAX 0.12 must inline it to lower its types. High operations inside lower with it."""
    return any(getattr(array, "is_high", False) for array in (*jaxpr.in_avals, *jaxpr.out_avals))


def _inline(*leaves: jax.Array, jaxpr: ClosedJaxpr, **_: Any) -> list[jax.Array]:
    return jaxpr_as_fun(jaxpr)(*leaves)


vars(_composite_p).update(is_high=_has_high_types, to_lojax=_inline)
_composite_p.def_impl(_run_eagerly)
_composite_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[_composite_p] = _jvp
batching.fancy_primitive_batchers[_composite_p] = _batch
mlir.register_lowering(_composite_p, functools.partial(_lower, "default"))
mlir.register_lowering(_composite_p, functools.partial(_lower, "cuda"), platform="cuda")
