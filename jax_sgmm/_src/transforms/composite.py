"""A primitive that stands for a function of other operations.

The function is its definition: it gives the result's type, every derivative and the lowering. Its
caller can give it a rule of its own for `vmap`, and `fused.py` gives it a kernel.

Each derivative traces the function anew. A `custom_vjp` with symbolic zeros needs that: in a jaxpr
that `jit` has cached, JAX would pair all of its backward passes with the last forward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_sgmm._src.core import jax_workarounds, meshes
from jax_sgmm._src.core.meshes import Axes

Result = TypeVar("Result")
Leaves = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """A composite's function and its shortcuts, which `composite` and `fused` describe."""

    name: str
    function: Callable = dataclasses.field(repr=False)
    batched: Callable | None = dataclasses.field(default=None, repr=False)
    beside_batch: Callable | None = dataclasses.field(default=None, repr=False)
    launch: Callable | None = dataclasses.field(default=None, repr=False)
    result: ShapedArray | None = None


def composite(
    name: str,
    function: Callable[..., Result],
    *args: object,
    batched: Callable[..., Result | None] | None = None,
    beside_batch: Callable[[Axes], Callable[..., Result]] | None = None,
    result: ShapedArray | None = None,
) -> Result:
    """`function(*args)`.

    Args:
        function: It may not close over a traced array.
        batched: Gives the result under `vmap`, batch first, or None to leave that to JAX. It takes
            a pytree that says which leaves of `args` have the batch as their first axis, and then
            `args`.
        beside_batch: Takes the mesh axes that split the batch of a `vmap`, and gives a `function`
            that does not use them.
        result: The type of its one result. Given that, `function` is first traced when it is
            differentiated or lowered. It may then have no collective.
    """
    return bind(composite_p, Definition(name, function, batched, beside_batch, None, result), args)


def bind(primitive: Primitive, definition: Definition, args: tuple[object, ...]) -> Any:
    """Call a primitive from `define`."""
    leaves, tree = jax.tree.flatten(args)
    jaxpr, types = None, definition.result
    if types is None:
        jaxpr, types = jax.make_jaxpr(definition.function, return_shape=True)(*args)
    params = {"definition": definition, "tree": tree, "jaxpr": jaxpr}
    with jax.named_scope(definition.name):
        results = primitive.bind(*leaves, **params, devices=jax_workarounds.device_request())
    return jax.tree.unflatten(jax.tree.structure(types), results)


def on_leaves(function: Callable, tree: jax.tree_util.PyTreeDef) -> Callable[..., list[jax.Array]]:
    """`function` with flat arguments and results."""
    return lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))


def lower_definition(ctx: mlir.LoweringRuleContext, *values: mlir.ir.Value, **params: Any) -> Any:
    """The lowering of a composite's function."""
    return mlir.lower_fun(functools.partial(_inline, **params))(ctx, *values)


def _inline(*leaves: jax.Array, jaxpr: ClosedJaxpr | None, **params: Any) -> Leaves:
    if jaxpr is None:
        return on_leaves(params["definition"].function, params["tree"])(*leaves)
    return jaxpr_as_fun(jaxpr)(*leaves)


def _types_and_effects(*_: ShapedArray, jaxpr: ClosedJaxpr | None, **params: Any) -> tuple:
    if jaxpr is None:
        return [params["definition"].result], frozenset()
    return jaxpr.out_avals, jaxpr.effects


def _has_high_types(*_: ShapedArray, jaxpr: ClosedJaxpr | None, **__: object) -> bool:
    return jaxpr is not None and any(map(jax_workarounds.is_high, jaxpr.in_avals + jaxpr.out_avals))


def _run_eagerly(primitive: Primitive, *leaves: jax.Array, **params: object) -> Leaves:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(primitive.bind, **params))(*leaves)


def _jvp(leaves: Leaves, tangents: Leaves, **params: Any) -> tuple[Leaves, Leaves]:
    moving = {i: dot for i, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)}

    def of_moving(moved: dict[int, jax.Array]) -> Leaves:
        args = params["tree"].unflatten([moved.get(i, leaf) for i, leaf in enumerate(leaves)])
        return jax.tree.leaves(params["definition"].function(*args))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def _batch(
    primitive: Primitive, vmap: Any, leaves: Leaves, axes: Sequence[int | None], **params: Any
) -> tuple[Leaves, list[int | None]]:
    definition, tree, jaxpr = params["definition"], params["tree"], params["jaxpr"]
    mapped = [axis is not None for axis in axes]
    # A collective, which is an effect, may name the axis of this `vmap`.
    is_pure = jaxpr is None or not jaxpr.effects
    if is_pure and not any(mapped):
        results = primitive.bind(*leaves, **params)
        return results, [None] * len(results)
    pairs = zip(leaves, axes, strict=True)
    leaves = [leaf if axis is None else jax.numpy.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    results, function, spmd_name = None, definition.function, vmap.spmd_name
    if spmd_name and set(spmd_name) <= set(meshes.mesh_of(leaves).manual_axes):
        # Inside `shard_map` the batch is local, and only a cast adds up its devices' gradients.
        leaves, spmd_name = meshes.vary_together(leaves), None
    if definition.batched and is_pure and not spmd_name and not meshes.is_partitioned(leaves):
        results = definition.batched(tree.unflatten(mapped), *tree.unflatten(leaves))
    if results is None:
        if definition.beside_batch and (busy := spmd_name or vmap.explicit_mesh_axis):
            function = definition.beside_batch(busy)
        if batch_axes := vmap.explicit_mesh_axis:
            shared = functools.partial(meshes.whole_over, batch_axes)
            leaves = [x if has else shared(x) for x, has in zip(leaves, mapped, strict=True)]
        in_axes = [0 if has else None for has in mapped]
        options = {"axis_name": vmap.name, "axis_size": vmap.size, "spmd_axis_name": spmd_name}
        each_member = jax.vmap(on_leaves(function, tree), in_axes, **options)
        results = composite(definition.name, each_member, *leaves)
    results = jax.tree.leaves(results)
    return results, [0] * len(results)


def define(name: str) -> Primitive:
    """A new primitive that stands for a `Definition`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    primitive.def_effectful_abstract_eval(_types_and_effects)
    jax_workarounds.define_high_lowering(primitive, _has_high_types, _inline)
    ad.primitive_jvps[primitive] = _jvp
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    mlir.register_lowering(primitive, lower_definition)
    return primitive


composite_p = define("jax_sgmm_composite")
