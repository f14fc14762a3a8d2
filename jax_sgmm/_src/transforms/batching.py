"""How one device runs a batched call: folded into one launch where it can be, else as a loop."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import export, lax

from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core.checks import MAX_DIMENSION, MAX_GROUPS
from jax_sgmm._src.transforms.operation import Call, Dims, Signature, Split, position

Arrays = list[jax.Array]
Runner = Callable[[Arrays], Arrays]


def run(call: Call, backend: Backend, split: Split, operands: Sequence[jax.Array]) -> Arrays:
    """The flat results of `call` on one device's operands."""
    if not call.batches:
        inputs = call.tree.unflatten(operands)
        # A program that forbids implicit broadcasts and promotions does so for its own code.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            run_named = jax.named_call(call.operation.run, name=call.operation.scope)
            return jax.tree.leaves(run_named(backend, split, inputs))

    def run_inner(members: Arrays) -> Arrays:
        return run(call.inner, backend, split, members)

    signature, mapped = call.signature(operands), call.batches[0]
    size = signature.results[0].shape[0]
    if size == 0:
        return [jnp.zeros(result.shape, result.dtype) for result in signature.results]
    if export.is_symbolic_dim(size):
        return _loop(run_inner, mapped, operands)
    member = call.inner.signature(
        [x.update(shape=x.shape[has:]) for x, has in zip(signature.operands, mapped, strict=True)]
    )
    if _folds_into_groups(member, mapped, size):
        return _fold(run_inner, member, mapped, operands, interleave=False)
    if _folds_into_rows(member, mapped, size) and not call.operation.couples_rows:
        return _fold(run_inner, member, mapped, operands, interleave=True)
    return _loop(run_inner, mapped, operands)


def _row_units(member: Signature) -> set[int]:
    return {dim.unit for dims in member.dims for dim in dims if dim.name == "m"}


def _is_stack(dims: Dims) -> bool:
    return sum(not dim.name.startswith("batch") for dim in dims) == 3


def _folds_into_groups(member: Signature, mapped: Sequence[bool], size: int) -> bool:
    """Whether the members can follow one another as further groups, without copying weights."""
    rows, groups = member.size("m"), member.size("g")
    batched = [*mapped, *[True] * len(member.results)]
    return (
        size * groups <= MAX_GROUPS
        and size * max(rows, groups * max(map(member.size, "rckn"))) <= MAX_DIMENSION
        and all(rows % unit == 0 for unit in _row_units(member))
        and all(
            position(dims, "m", "g") is not None if has else not _is_stack(dims)
            for dims, has in zip(member.dims, batched, strict=True)
        )
    )


def _folds_into_rows(member: Signature, mapped: Sequence[bool], size: int) -> bool:
    """Whether members differ only in their rows, so that they can share each group."""
    batched = [*mapped, *[True] * len(member.results)]
    return (
        size * member.size("m") <= MAX_DIMENSION
        and _row_units(member) == {1}
        and all(
            position(dims, "m") is not None
            for dims, has in zip(member.dims, batched, strict=True)
            if has
        )
    )


def _fold(
    run_inner: Runner,
    member: Signature,
    mapped: Sequence[bool],
    operands: Sequence[jax.Array],
    interleave: bool,
) -> Arrays:
    """Merge the batch into the rows and groups, or with `interleave` under each row."""
    size = len(operands[mapped.index(True)])
    names = ("m",) if interleave else ("m", "g")

    def merge(operand: jax.Array, dims: Dims, has: bool) -> jax.Array:
        axis, is_bounds = position(dims, *names), position(dims, "edge") is not None
        if axis is None:
            return operand * size if is_bounds else operand
        operand = operand if has else lax.broadcast(operand, (size,))
        if is_bounds:
            operand += member.size("m") * lax.broadcasted_iota(jnp.int32, operand.shape, 0)
        return lax.collapse(jnp.moveaxis(operand, 0, axis + interleave), axis, axis + 2)

    def separate(result: jax.Array, dims: Dims, shape: tuple[int, ...]) -> jax.Array:
        axis = position(dims, *names)
        assert axis is not None
        axis += interleave
        return jnp.moveaxis(result.reshape(*shape[:axis], size, *shape[axis:]), axis, 0)

    results = run_inner(list(map(merge, operands, member.operand_dims, mapped)))
    return list(map(separate, results, member.result_dims, [x.shape for x in member.results]))


def _loop(run_inner: Runner, mapped: Sequence[bool], operands: Sequence[jax.Array]) -> Arrays:
    def step(members: list[jax.Array | None]) -> Arrays:
        pairs = zip(operands, members, strict=True)
        return run_inner([shared if member is None else member for shared, member in pairs])

    return lax.map(step, [x if has else None for x, has in zip(operands, mapped, strict=True)])
