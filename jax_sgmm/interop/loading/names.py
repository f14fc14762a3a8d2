"""Which tensors are one layer's experts, and which part of them each is."""

import collections
import re
from typing import NamedTuple

import numpy as np

from jax_sgmm.interop.loading.files import Checkpoint, Tensor

_PROJECTIONS = {
    **dict.fromkeys(["gate_proj", "w1"], "gate"),
    **dict.fromkeys(["up_proj", "w3"], "up"),
    **dict.fromkeys(["down_proj", "w2", "output_linear"], "down"),
    **dict.fromkeys(["gate_up_proj", "input_linear"], "gate_up"),
}
_PART = re.compile(rf"(?:experts\.)?(?:(\d+)\.)?({'|'.join(_PROJECTIONS)})(?:[._](.+))?")
_SYNONYMS = {
    **dict.fromkeys(["weight_packed", "blocks"], "weight"),
    **dict.fromkeys(["weight_scale", "weight_scale_inv", "scale_inv", "scales"], "scale"),
}
# Tokens are scaled as they come, and the shapes are checked against each other.
_IGNORED = re.compile(r"input_(global_scale|scale|zero_point|amax)|activation_scale|weight_shape")
_ROUTER = r"(gate|router|router\.layer)\.weight"


class Field(NamedTuple):
    """One array of a projection: a tensor for each expert, or one for all."""

    tensors: tuple[Tensor, ...]
    stacked: bool

    @property
    def first(self) -> Tensor:
        return self.tensors[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.first.shape if self.stacked else (len(self.tensors), *self.first.shape)

    def read(self, experts: range) -> np.ndarray:
        """These experts' part of it."""
        if self.stacked:
            return self.first.read(experts.start, len(experts))
        return np.stack([self.tensors[expert].read() for expert in experts])


class Layer(NamedTuple):
    """The fields of each projection by name, and the number of experts that the router knows."""

    projections: dict[str, dict[str, Field]]
    routed: int | None


def find_layer(checkpoint: Checkpoint, layer: int, prefix: str | None) -> Layer:
    """The routed experts of `layer`, whose names start with any `prefix`."""
    pattern = re.compile(
        rf"((?:.*\.)?layers\.{layer}\.(?:(?!shared)[^.]+\.)*?)"
        rf"(experts\..+|(?:in|out)put_linear\..+|{_ROUTER})"
    )
    tensors = checkpoint.tensors(
        lambda name: name.startswith(prefix or "") and pattern.fullmatch(name)
    )
    blocks: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    routers = {}
    for name, tensor in tensors.items():
        block, rest, router = pattern.fullmatch(name).groups()  # type: ignore[union-attr]
        if router:
            routers[block] = tensor.shape[0] if tensor.shape else None
        else:
            blocks[block][rest] = tensor
    # The layers for multi-token prediction are numbered from 0 again.
    found = sorted(block for block in blocks if prefix or not re.search(r"(^|\.)mtp\.", block))
    if not found:
        absent = checkpoint.file_of is None and checkpoint.absent_shard()
        remedy = (
            f"add the shard {absent}"
            if absent
            else "it is dense or has other names, so try another"
        )
        raise ValueError(f"layer {layer} has no routed experts in {checkpoint.folder}; {remedy}")
    if found[1:]:
        raise ValueError(
            f"layer {layer} has experts under each of {found}; choose one with prefix="
        )
    return Layer(_by_projection(found[0], blocks[found[0]]), routers.get(found[0]))


def _by_projection(block: str, tensors: dict[str, Tensor]) -> dict[str, dict[str, Field]]:
    parts: dict[tuple[str, str], dict[int | None, Tensor]] = collections.defaultdict(dict)
    for rest, tensor in tensors.items():
        if not (part := _PART.fullmatch(rest)):
            raise unused(tensor)
        index, projection, field = part[1] and int(part[1]), part[2], part[3] or "weight"
        if not _IGNORED.fullmatch(field):
            key = _PROJECTIONS[projection], _SYNONYMS.get(field, field)
            if parts[key].setdefault(index, tensor) is not tensor:  # type: ignore[arg-type]
                raise unused(tensor)
    count = 1 + max((i for found in parts.values() for i in found if i is not None), default=-1)
    projections: dict[str, dict[str, Field]] = collections.defaultdict(dict)
    for (projection, field), found in parts.items():
        projections[projection][field] = _field(found, count)
    needed = ("gate_up", "down") if "gate_up" in projections else ("gate", "up", "down")
    for projection, fields in projections.items():
        if projection not in needed:
            raise unused(next(iter(fields.values())).first)
    for projection in needed:
        if projection not in projections:
            raise ValueError(
                f"the experts under {block} have no {projection} projection; add the shard that "
                "holds it. Experts without a gate are not supported"
            )
    return {projection: projections[projection] for projection in needed}


def _field(found: dict[int | None, Tensor], count: int) -> Field:
    index, first = next(iter(found.items()))
    if None in found:
        if len(found) > 1 or not first.shape:
            raise unused(found[None])
        return Field((first,), stacked=True)
    for expert in range(count):
        if expert not in found:
            name = first.name.replace(f"experts.{index}.", f"experts.{expert}.")
            raise ValueError(f"the files lack {name}; add the shard that holds it")
        if (other := found[expert])[2:4] != first[2:4]:
            raise ValueError(
                f"{other.name} is {other.dtype} {list(other.shape)}, but {first.name} is "
                f"{first.dtype} {list(first.shape)}; use a checkpoint whose experts are all alike"
            )
    return Field(tuple(found[expert] for expert in range(count)), stacked=False)


def unused(tensor: Tensor) -> ValueError:
    """The refusal of a tensor that may change the result."""
    return ValueError(
        f"{tensor.name} would change the experts' result, but load_experts does not use it; take "
        "a checkpoint without it, such as the model's BF16 or FP8 one"
    )
