"""Storing a shared expert in the routed experts' stack, so that one call of the layer runs both.

An expert's result is a sum over its width. So a shared expert n times as wide as the routed ones
is the sum of n slices of their width, each of which is a further choice of every token.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jax_sgmm._src.api.lora import LoRA
from jax_sgmm._src.container import Quantized, Structure, parts_of, structure_of
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.operands import Parts
from jax_sgmm.interop.experts import Experts, Stack, Weight, adapters_of, base_of

_G, _K, _N = range(3)  # the axes of a weight

_Bias = TypeVar("_Bias")  # None, an array, or a pair of arrays


class _Unfit(Exception):
    """The weights cannot be cut or joined without changing their values or their format."""


def join_shared(routed: Experts, shared: Experts) -> Experts | None:
    """`routed`, followed by the slices of `shared`. None if that would not be the same function.

    Only the bases grow. An adapter keeps one member for each routed expert.
    """
    width, shared_width = routed.w_out.shape[_K], shared.w_out.shape[_K]
    if not width or not shared_width or shared_width % width:
        return None
    if (routed.activation, routed.recipe) != (shared.activation, shared.recipe):
        return None
    if adapters_of(shared):
        return None
    if routed.gates_on_input or shared.gates_on_input or meshes.may_be_split((routed, shared)):
        return None
    count = shared_width // width
    # A function may mix the elements of a hidden row, and a bias belongs to the whole expert.
    has_biases = shared.b_in is not None or shared.b_out is not None
    if count > 1 and (has_biases or callable(shared.activation)):
        return None
    try:
        return dataclasses.replace(
            routed,
            w_in=_join_w_in(routed, shared, count),
            w_out=_append(routed.w_out, _split(base_of(shared.w_out), count, _K)),
            b_in=_join_biases(routed.b_in, shared.b_in),
            b_out=_join_biases(routed.b_out, shared.b_out),
        )
    except _Unfit:
        return None


def _append(routed: Weight, slices: Sequence[Stack]) -> Weight:
    joined = _concatenate([base_of(routed), *slices], _G)
    return dataclasses.replace(routed, base=joined) if isinstance(routed, LoRA) else joined


def _join_biases(routed: _Bias, shared: _Bias) -> _Bias:
    if len(jax.tree.leaves(routed)) != len(jax.tree.leaves(shared)):
        raise _Unfit
    return jax.tree.map(lambda *pair: _concatenate_arrays(pair, _G), routed, shared)


def _join_w_in(routed: Experts, shared: Experts, count: int) -> Weight | tuple[Weight, Weight]:
    """Either of the two may hold gate and up as a pair, or side by side in one weight."""
    given = [base_of(w) for w in (shared.w_in if isinstance(shared.w_in, tuple) else [shared.w_in])]
    if count == 1 and not isinstance(routed.w_in, tuple):
        return _append(routed.w_in, [_concatenate(given, _N)])

    width = routed.w_out.shape[_K]
    if any(weight.shape[_N] % (count * width) for weight in given):
        raise _Unfit
    # The gate's slices come first and up's second, so each slice has every count-th piece.
    pieces = [piece for weight in given for piece in _split(weight, weight.shape[_N] // width, _N)]
    if not isinstance(routed.w_in, tuple):
        slices = [_concatenate(pieces[index::count], _N) for index in range(count)]
        return _append(routed.w_in, slices)
    if len(pieces) != 2 * count:
        raise _Unfit
    gate, up = routed.w_in
    return _append(gate, pieces[:count]), _append(up, pieces[count:])


def _split(weight: Stack, count: int, axis: int) -> Sequence[Stack]:
    """`count` equal pieces along K or N."""
    if count == 1:
        return [weight]
    if not isinstance(weight, Quantized):
        return jnp.split(weight, count, axis)
    stored_axis, has_axis = _along(weight, axis, weight.shape[axis] // count)
    leaves = [
        jnp.split(leaf, count, stored_axis) if is_cut and leaf is not None else [leaf] * count
        for leaf, is_cut in zip(parts_of(weight), has_axis, strict=True)
    ]
    return [_like(weight, Parts._make(piece)) for piece in zip(*leaves, strict=True)]


def _concatenate(weights: Sequence[Stack], axis: int) -> Stack:
    """The weights, which must have one format, joined along G or N."""
    if len(weights) == 1:
        return weights[0]
    quantized = [weight for weight in weights if isinstance(weight, Quantized)]
    if not quantized:
        return _concatenate_arrays([w for w in weights if not isinstance(w, Quantized)], axis)
    first = quantized[0]
    if len(quantized) < len(weights) or len(set(map(structure_of, quantized))) > 1:
        raise _Unfit
    stored_axis, has_axis = _along(first, axis, first.shape[axis])
    joined = []
    for leaves, is_joined in zip(
        zip(*map(parts_of, quantized), strict=True), has_axis, strict=True
    ):
        present = [leaf for leaf in leaves if leaf is not None]
        if present and (len(present) < len(leaves) or not is_joined):
            raise _Unfit
        joined.append(_concatenate_arrays(present, stored_axis) if present else None)
    return _like(first, Parts._make(joined))


def _concatenate_arrays(arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    if len({(a.dtype, a.ndim, a.shape[:axis], a.shape[axis + 1 :]) for a in arrays}) > 1:
        raise _Unfit
    return jnp.concatenate(arrays, axis)


def _along(weight: Quantized, axis: int, size: int) -> tuple[int, tuple[bool, bool, bool]]:
    """Where `axis` is stored, and whether the data, the scale and the group scale vary along it.

    A piece of `size` along that axis must consist of whole blocks.
    """
    structure, (_, scale, group_scale) = structure_of(weight), parts_of(weight)
    if structure != Structure(weight.block, structure.transposed):
        raise _Unfit
    stored_axis = _K + _N - axis if structure.transposed and axis != _G else axis
    extent = (1, *(weight.block or (None, None)))[stored_axis]
    if extent and size % extent:
        raise _Unfit
    has_group_scales = group_scale is not None and stored_axis < group_scale.ndim
    return stored_axis, (True, scale is not None and extent is not None, has_group_scales)


def _like(weight: Quantized, parts: Parts) -> Quantized:
    stored = Quantized(parts.data, parts.scale, block=weight.block, group_scale=parts.group_scale)
    return stored.mT if structure_of(weight).transposed else stored
