"""The checks of a layer's weights, biases and `w_quantized`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_sgmm._src.api.lora import LoRA, check_factors
from jax_sgmm._src.api.matmul import check_operand
from jax_sgmm._src.container import Quantized, as_operand, check_leaves, parts_of, structure_of
from jax_sgmm._src.core import checks
from jax_sgmm._src.core.formats import Format
from jax_sgmm._src.core.operands import Layout, swap_axes_if
from jax_sgmm._src.core.recipes import TrainingFormats, float_dtypes
from jax_sgmm._src.layers.layer import Projection, Weights

Given = tuple[Any, Any, Any]  # a weight, its bias and its `w_quantized`, unchecked


class Names(NamedTuple):
    """What the user calls the parts of a projection."""

    weight: str
    bias: str
    prepared: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AsBfloat16:
    """A float32 weight that stands for its cast to bfloat16, as `Weights.rounds_to_bf16` says."""

    stored: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def weight_axes(transposed: bool) -> str:
    """The axes of a stack of weights, as an error message names them."""
    return "[G, N, K]" if transposed else "[G, K, N]"


def check_weight(
    name: str, weight: object, transposed: bool, dtypes: tuple[np.dtype, ...], width: int, why: str
) -> Any:
    """A plain or `Quantized` stack whose K is `width`, where `why` says what calls for that."""
    weight = check_operand(name, weight, weight_axes(transposed), dtypes=dtypes)
    count, _, columns = swap_axes_if(transposed, weight.shape)
    why += " with transposed=True" * transposed
    checks.check_shape(name, weight.shape, swap_axes_if(transposed, (count, width, columns)), why)
    return weight


def check_projection(
    names: Names,
    given: Given,
    transposed: bool,
    width: int,
    takes_halves: bool,
    formats: TrainingFormats | None,
    origin: str = "",
    shards_of_n: int = 1,
) -> Projection:
    """The projection that takes rows of `width`.

    `origin` says in an error message where `width` comes from. The bias is whole where the weight
    is one of `shards_of_n`.
    """
    weight, bias, prepared = map(checks.unwrap, given)
    if not checks.is_halves(weight):
        return (_check_weights(names, given, transposed, width, formats, origin, shards_of_n),)
    if len(weight) != 2 or not takes_halves:
        raise ValueError(
            f"{names.weight} is a tuple of {len(weight)}, but a tuple must be (gate, up) and needs "
            "a gated activation such as 'swiglu'; otherwise pass one array"
        )
    for name, part in ((names.bias, bias), (names.prepared, prepared)):
        if part is not None and not _is_pair(part):
            raise ValueError(
                f"{names.weight} is a tuple (gate, up), so {name} must be such a tuple too, but "
                f"was {type(part).__name__}"
            )
    halves: Any = zip(weight, bias or (None, None), prepared or (None, None), strict=True)
    gate, up = (
        _check_weights(
            Names(*(f"{name}[{i}]" for name in names)), half, transposed, width, formats, origin
        )
        for i, half in enumerate(halves)
    )
    of_up, of_gate = (swap_axes_if(transposed, half.shape) for half in (up, gate))
    checks.check_shape(f"{names.weight}[1]", of_up, of_gate, "like the gate")
    return gate, up


def _check_weights(
    names: Names,
    given: Given,
    transposed: bool,
    width: int,
    formats: TrainingFormats | None,
    origin: str,
    shards_of_n: int = 1,
) -> Weights:
    (weight, bias, prepared), dtypes = map(checks.unwrap, given), float_dtypes(formats)
    if isinstance(weight, LoRA):
        if isinstance(checks.unwrap(weight.base), LoRA | tuple):
            raise TypeError(
                f"{names.weight}.base must be one array or Quantized, but was "
                f"{type(checks.unwrap(weight.base)).__name__}; give gate and up a LoRA each, and "
                "join several adapters of one weight along their rank"
            )
        of_base = names._replace(weight=f"{names.weight}.base"), (weight.base, bias, prepared)
        base = _check_weights(*of_base, transposed, width, formats, origin, shards_of_n)
        a, b = check_factors(names.weight, weight, base.shape, dtypes)
        return dataclasses.replace(base, lora_a=a, lora_b=b)
    if isinstance(weight, AsBfloat16):
        stored = weight.stored, bias, prepared
        base = _check_weights(names, stored, transposed, width, formats, origin, shards_of_n)
        base = dataclasses.replace(base, rounds_to_bf16=True)
        # `w_quantized` implies microbatches, whose gradients XLA adds up in a further pass. That
        # pass can also cast them to float32, so wgrad moves fewer bytes by writing bfloat16.
        return base if base.forward is None else base.rounded()
    why = f"to multiply rows of {width}{origin}"
    weight = check_weight(names.weight, weight, transposed, dtypes, width, why)
    count, _, columns = swap_axes_if(transposed, weight.shape)
    if isinstance(bias, tuple) and any(np.ndim(half) == 2 for half in bias):
        raise ValueError(
            f"{names.bias} is a tuple, but {names.weight} is not; pass both as (gate, up) or both "
            "as single arrays"
        )
    if bias is not None:
        bias = checks.typed_array(names.bias, bias, dtypes)
        why = f"for {names.weight} of shape {weight.shape}"
        why += ", since parallel's fsdp splits no bias" * (shards_of_n > 1)
        checks.check_shape(names.bias, np.shape(bias), (count, columns * shards_of_n), why)
    if prepared is not None:
        prepared = _check_prepared(names, weight, transposed, prepared, formats)
    if isinstance(weight, Quantized):
        master = weight.value if weight.value is None or transposed else weight.value.mT
        return Weights(master, bias, as_operand(weight), frozen=True, transposed=transposed)
    forward, dgrad = (
        copy and as_operand(copy) for copy in lax.stop_gradient(prepared or (None, None))
    )
    dgrad = dgrad and dataclasses.replace(dgrad, layout=Layout.MN_MAJOR)
    return Weights(weight, bias, forward, dgrad, transposed=transposed)


def _check_prepared(
    names: Names, weight: Any, transposed: bool, prepared: Any, formats: TrainingFormats | None
) -> tuple[Quantized | None, Quantized | None] | None:
    source = f"quantize_weights({names.weight}, recipe{', transposed=True' * transposed})"
    of_forward, of_dgrad = formats.of_weights if formats else (None, None)
    prepared = tuple(map(checks.unwrap, prepared)) if _is_pair(prepared) else prepared
    if not (of_forward or of_dgrad) and _is_pair(prepared) and not jax.tree.leaves(prepared):
        return None
    if formats is None or isinstance(weight, Quantized):
        reason = "recipe is None" if formats is None else f"{names.weight} is already Quantized"
        raise ValueError(f"{names.prepared} was given, but {reason}; leave it out")
    if not _is_pair(prepared) or not all(isinstance(one, Quantized | None) for one in prepared):
        raise TypeError(f"{names.prepared} must be the pair from {source}, but was {prepared!r}")
    for quantized in filter(None, prepared):
        check_leaves(names.prepared, quantized)
    (count, k, n), (forward, backward) = swap_axes_if(transposed, weight.shape), prepared
    if not (
        (forward is None or structure_of(forward).transposed)
        and _has_format(forward, of_forward, (count, n, k))
        and _has_format(backward, of_dgrad, (count, k, n))
    ):
        raise ValueError(
            f"{names.prepared} is {prepared!r}, which does not go with {names.weight} of shape "
            f"{weight.shape} and recipe {formats.name!r}; make it with {source}"
        )
    for role, copy in (("forward", forward), ("dgrad", backward)):
        made_for = copy and structure_of(copy).made_for
        if made_for not in (None, copy_label(role, transposed)):
            raise ValueError(
                f"{names.prepared} holds the copy for {made_for!r} where this call needs that for "
                f"{copy_label(role, transposed)!r}; make it with {source}, and keep its order"
            )
    return forward, backward


def copy_label(role: str, transposed: bool) -> str:
    """The mark of a square weight's copy for "forward" or "dgrad", which shapes cannot tell."""
    return f"{role}, transposed=True" if transposed else role


def _has_format(quantized: Quantized | None, fmt: Format | None, stored: tuple[int, ...]) -> bool:
    if quantized is None or fmt is None:
        return quantized is fmt
    data = parts_of(quantized).data
    return (data.shape, data.dtype, quantized.block) == (stored, fmt.element, fmt.block)
