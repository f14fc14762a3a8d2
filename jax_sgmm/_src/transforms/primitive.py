"""The JAX primitive around an `Operation`, with every rule written once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType, NamedSharding

from jax_sgmm._src import backends
from jax_sgmm._src.core import checks, jax_workarounds, meshes
from jax_sgmm._src.transforms import batching as batched
from jax_sgmm._src.transforms import sharding
from jax_sgmm._src.transforms.operation import Call, Dims, Inputs, Operation


def define(name: str) -> Primitive:
    """A new primitive, to be bound through `apply`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    primitive.def_abstract_eval(_result_types)
    stacking = functools.partial(_stack_partial_sums, primitive)
    jax_workarounds.define_high_lowering(primitive, _has_partial_sums, stacking)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    mlir.register_lowering(primitive, functools.partial(_lower, "default"))
    for platform in ("cuda", "rocm"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    return primitive


def apply(
    primitive: Primitive,
    operation: Operation[Inputs],
    inputs: Inputs,
    *,
    batched: bool = False,
    like: ShapedArray | None = None,
) -> Any:
    """The results of `operation`.

    With `batched` every array has one more leading axis. `like` is the type of an array whose
    sharding on Explicit axes the only result should have.
    """
    operands, tree = jax.tree.flatten(inputs)
    call = Call(operation, tree, ((True,) * len(operands),) if batched else ())
    results = _bind(primitive, call, operands, [] if like is None else [like.sharding.spec])
    results = call.signature(operands).result_tree.unflatten(results)
    return results if like is None else meshes.shard_like(results, like)


def _bind(
    primitive: Primitive, call: Call, operands: Sequence[Any], result_specs: Sequence[Any] = ()
) -> list[jax.Array]:
    """Bind on operands that vary alike and are sharded alike, as the other rules assume."""
    operands, mesh = meshes.vary_together(operands), meshes.mesh_of(operands)
    bind = functools.partial(primitive.bind, call=call, devices=jax_workarounds.device_request())
    if not mesh.explicit_axes:
        return bind(*operands)

    signature = call.signature(operands)
    specs = [*map(meshes.spec_of, operands), *result_specs]
    split = sharding.plan(signature, mesh, specs)

    def place(operand: jax.Array, dims: Dims) -> jax.Array:
        spec = sharding.spec_of(dims, split)
        # `vmap`, which the rules of a batched call use, refuses tags.
        return meshes.reshard(
            operand, mesh, spec if call.batches else meshes.keep_reduced(spec, operand)
        )

    results = bind(*map(place, operands, signature.operand_dims))
    restored = sharding.restore_rows(signature, mesh, specs, split)
    unreduced = call.operation.unreduced_axes(split)
    return [
        meshes.reshard(result, mesh, sharding.spec_of(dims, restored, unreduced))
        for result, dims in zip(results, signature.result_dims, strict=True)
    ]


def _run_eagerly(primitive: Primitive, *operands: jax.Array, **params: object) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(primitive, **params)(*operands)


@functools.lru_cache(maxsize=256)
def _compiled(primitive: Primitive, **params: object) -> Callable:
    return jax.jit(functools.partial(primitive.bind, **params))


def _result_types(*operands: ShapedArray, call: Call, devices: object) -> list[Any]:
    signature, mesh = call.signature(operands), meshes.mesh_of_types(operands)
    split = sharding.plan(signature, mesh, [operand.sharding.spec for operand in operands])
    unreduced = call.operation.unreduced_axes(split)
    types = [
        operands[0].update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=NamedSharding(mesh, sharding.spec_of(dims, split, unreduced)),
        )
        for result, dims in zip(signature.results, signature.result_dims, strict=True)
    ]
    return [result.lo_ty()[0] for result in types] if call.stacks_partial_sums else types


def _has_partial_sums(*operands: ShapedArray, call: Call, devices: object) -> bool:
    """Whether a result is `unreduced` and "high": JAX 0.12 lowers such a type only as a stack."""
    if not any(operand.sharding.mesh.explicit_axes for operand in operands):
        return False
    return any(result.is_high for result in _result_types(*operands, call=call, devices=devices))


def _stack_partial_sums(
    primitive: Primitive, *operands: jax.Array, call: Call, devices: object
) -> Any:
    types = _result_types(*map(jax.typeof, operands), call=call, devices=devices)
    stacking = dataclasses.replace(call, stacks_partial_sums=True)
    stacks = primitive.bind(*operands, call=stacking, devices=devices)
    return [result.raise_val(stack) for result, stack in zip(types, stacks, strict=True)]


def _batch(
    primitive: Primitive,
    _: object,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    call: Call,
    devices: object,
) -> tuple[list[jax.Array], list[int | None]]:
    mapped = tuple(axis is not None for axis in axes)
    if any(mapped):
        pairs = zip(operands, axes, strict=True)
        operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        call = dataclasses.replace(call, batches=(mapped, *call.batches))
    results = _bind(primitive, call, operands)
    return results, [0 if any(mapped) else None] * len(results)


def _over_batches(call: Call, rule: Callable, second_like_operands: bool) -> Callable:
    """Wrap `rule(operands, second)` in one `vmap` for each of the call's batches.

    With `second_like_operands`, `second` is batched as the operands are. Otherwise it has every
    batch axis, as a cotangent does.
    """
    for mapped in reversed(call.batches):
        axes = [0 if has else None for has in mapped]
        rule = jax.vmap(rule, in_axes=(axes, axes if second_like_operands else 0))
    return rule


def _jvp(
    operands: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    *,
    call: Call,
    devices: object,
) -> tuple[Any, Any]:
    def rule(
        operands: Sequence[jax.Array], tangents: Sequence[jax.Array | None]
    ) -> tuple[Any, Any]:
        results, dots = call.operation.jvp(*map(call.tree.unflatten, (operands, tangents)))
        return jax.tree.leaves(results), jax.tree.leaves(dots)

    nonzero = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    return _over_batches(call, rule, second_like_operands=True)(list(operands), nonzero)


def _transpose(
    cotangents: Sequence[jax.Array], *operands: Any, call: Call, devices: object
) -> list[Any]:
    (cotangent,) = cotangents
    (index,) = [index for index, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    wanted = meshes.gradient_type(operands[index].aval)
    shared = tuple(level for level, mapped in enumerate(call.batches) if not mapped[index])
    # The gradients of a batch's members are added before they are rounded.
    dtype = checks.promote(wanted.dtype, jnp.float32) if shared else wanted.dtype

    def rule(known: Sequence[jax.Array | None], cotangent: jax.Array) -> jax.Array:
        return call.operation.transpose(
            call.tree.unflatten(known), cotangent, dtype, wanted.sharding.spec.unreduced
        )

    known = [None if ad.is_undefined_primal(x) else x for x in operands]
    result = None
    if (
        shared
        and len(shared) == len(call.batches)
        and not meshes.is_partitioned((known, cotangent))
    ):
        members = _over_batches(call, lambda *both: both, second_like_operands=False)(
            known, cotangent
        )
        inputs, dy = jax.tree.map(lambda x: lax.collapse(x, 0, len(shared)), members)
        result = call.operation.transpose_shared(call.tree.unflatten(inputs), dy, wanted.dtype)
    if result is None:
        result = _over_batches(call, rule, second_like_operands=False)(known, cotangent)
        result = result.sum(shared).astype(wanted.dtype) if shared else result
    result = meshes.shard_like(result, wanted)
    return [result if position == index else None for position in range(len(operands))]


def partitioner_decides(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA has yet to split the program that is being lowered over several devices."""
    context = ctx.module_context.axis_context
    return isinstance(context, mlir.ShardingContext) and context.num_devices > 1


def lower_on_shard(
    function: Callable,
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    values: Sequence[Any],
) -> Any:
    """Lower a backend's `function`. The result types are settled, so it tracks no varying axes."""
    types = [operand.update(manual_axis_type=ManualAxisType()) for operand in operands]
    return mlir.lower_fun(function)(ctx.replace(avals_in=types), *values)


def _lower(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *values: mlir.ir.Value,
    call: Call,
    devices: object,
) -> Any:
    types = cast(Sequence[ShapedArray], ctx.avals_in)
    arrays = [*types, *cast(Sequence[ShapedArray], ctx.avals_out)]
    backend = backends.select(platform, [array.dtype for array in arrays])
    mesh, undecided = meshes.mesh_of_types(types), partitioner_decides(ctx)

    def lower(function: Callable, operands: Sequence[Any]) -> Any:
        return lower_on_shard(function, ctx, operands, values)

    if mesh.explicit_axes and not (undecided and mesh.auto_axes):
        return lower(functools.partial(sharding.on_explicit_axes, call, backend), ctx.avals_in)
    if not undecided:
        return lower(lambda *operands: batched.run(call, backend, {}, operands), ctx.avals_in)
    with jax.sharding.use_abstract_mesh(jax_workarounds.NO_MESH):
        unsharded = [ShapedArray(array.shape, array.dtype) for array in types]
        return lower(functools.partial(sharding.on_auto_axes, call, backend), unsharded)
