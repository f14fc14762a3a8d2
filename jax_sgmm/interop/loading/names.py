"""Which tensors are one layer's experts, and which projection each belongs to.

    model.layers.3.mlp.  experts.  17.     down_proj  .weight_scale
    block                          expert  projection  field

A tensor that stacks all experts has no number in its name.
"""

import collections
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jax_sgmm.interop.loading.files import Checkpoint, Tensor, read_headers

# "gate_up" has the gate's outputs first and up's second. In "interleaved" they alternate.
Projection = Literal["gate", "up", "gate_up", "interleaved", "down"]

PROJECTIONS: dict[str, Projection] = {
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "wi": "up",
    "gate_up_proj": "gate_up",
    "input_linear": "gate_up",
    "down_proj": "down",
    "w2": "down",
    "wo": "down",
    "output_linear": "down",
}
_FIELD_SYNONYMS = {
    **dict.fromkeys(["weight_packed", "blocks"], "weight"),
    **dict.fromkeys(["weight_scale", "weight_scale_inv", "scale_inv", "scales"], "scale"),
}
# Tokens are scaled as they come, so their stored scales are not needed. Nor is a stored shape.
_IGNORED_FIELDS = re.compile(
    r"input_(global_scale|scale|zero_point|amax)|activation_scale|weight_shape"
)
# What follows the block in the name of an expert's tensor. Granite and Step have no `experts.`.
_OF_EXPERTS = r"experts\..+|(?:in|out)put_linear\..+|(?<=\.moe\.)(?:gate|up|down)_proj\..+"
# What may lie beside the experts: the router, a shared expert, and a norm of the block's result.
_NEIGHBOURS = re.compile(
    r"(gate|router\w*|shared?_\w+|moe_statics|expert_bias|tokens_per_expert|post_mlp_layernorm"
    r"|(experts\.)?e_score_correction_bias)(\..+)?"
)
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
# Towers for images and sound, and the layers for multi-token prediction, count from 0 again.
TOWER = re.compile(r"(^|\.)(vision|visual|audio)\w*\.(.+\.)?\d+\.")
_PREDICTION = re.compile(r"(^|\.)mtp\.")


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


Fields = dict[str, Field]  # by names such as "weight", "scale" and "bias"
Projections = dict[Projection, Fields]  # in the order of their use, so "down" is last


class Block(NamedTuple):
    """The module of a layer that holds the router and the experts."""

    name: str  # how its tensors' names start
    experts: dict[str, Tensor]  # by the rest of their names
    neighbours: dict[str, Path]  # the file of each other tensor, by the rest of its name

    def router_count(self) -> int | None:
        """The number of experts that the router knows, if it has one of the usual names."""
        for rest in _ROUTERS:
            if rest in self.neighbours:
                (router,) = read_headers({self.name + rest: self.neighbours[rest]}).values()
                return router.shape[0] if router.shape else None
        return None


def _layer_pattern(number: str) -> re.Pattern[str]:
    return re.compile(rf"(?:.*\.)?(?:layers|blocks?)\.{number}\.")


def expert_pattern(number: str) -> re.Pattern[str]:
    """Matches the tensors of routed experts in the layer of that number. Group 1 is the block."""
    return re.compile(rf"({_layer_pattern(number).pattern}(?:(?!share)[^.]+\.)*?)({_OF_EXPERTS})")


def in_language_model(name: str) -> bool:
    return not (TOWER.search(name) or _PREDICTION.search(name))


def find_block(checkpoint: Checkpoint, layer: int, prefix: str | None) -> Block:
    """The block with the routed experts of `layer`, whose names start with any `prefix`."""
    of_layer, of_experts = _layer_pattern(str(layer)), expert_pattern(str(layer))
    places = checkpoint.locate(of_layer.match)
    matches = [of_experts.fullmatch(name) for name in places if name.startswith(prefix or "")]
    block = _only_block({match[1] for match in matches if match}, checkpoint, layer, prefix)

    experts, neighbours = {}, {}
    layer_start = of_layer.findall(block)[0]
    for name, path in places.items():
        rest = name.removeprefix(block)
        match = of_experts.fullmatch(name)
        if name.startswith(block) and _NEIGHBOURS.fullmatch(rest):
            neighbours[rest] = path
        elif match and match[1] == block:
            experts[name] = path
        elif _may_belong_to_experts(name, block, layer_start):
            raise unused(name)

    # An adapter's names have the block in their middle.
    for name, path in checkpoint.left_out(lambda name: block in name).items():
        if name not in places and of_experts.fullmatch(name):
            raise ValueError(
                f"{name} belongs to these experts, but lies in {path.name}, which is not among "
                "the model's files; add the shard to the index or to the files, or move it away"
            )
    tensors = {name.removeprefix(block): tensor for name, tensor in read_headers(experts).items()}
    return Block(block, tensors, neighbours)


def _only_block(blocks: set[str], checkpoint: Checkpoint, layer: int, prefix: str | None) -> str:
    found = sorted(block for block in blocks if prefix or in_language_model(block))
    if not found:
        absent = checkpoint.file_of is None and checkpoint.absent_shard()
        remedy = f"add the shard {absent}" if absent else "it is dense or has other names"
        under = f" under prefix={prefix!r}" if prefix else ""
        raise ValueError(
            f"layer {layer} has no routed experts{under} in {checkpoint.folder}; {remedy}"
        )
    if found[1:]:
        raise ValueError(
            f"layer {layer} has experts under each of {found}; choose one with prefix="
        )
    return found[0]


def _may_belong_to_experts(name: str, block: str, layer_start: str) -> bool:
    """Whether an unknown tensor lies in the experts' block, or in their layer under their name.

    Where the block is the whole layer, as in Gemma 4, it also holds attention and the norms.
    """
    if block != layer_start and name.startswith(block):
        return True
    module = name.removeprefix(layer_start).split(".")[0]
    return name.startswith(layer_start) and "expert" in module and not _NEIGHBOURS.fullmatch(module)


def by_projection(
    block: Block, family_names: Mapping[str, Projection], gated: bool | None
) -> Projections:
    """The fields of each projection. With `gated=None` the experts may have a gate or not."""
    names = PROJECTIONS | dict(family_names)
    choices = "|".join(map(re.escape, names))
    pattern = re.compile(rf"(?:experts\.)?(?:(?:expert_)?(\d{{1,9}})\.)?({choices})(?:[._](.+))?")
    parts: dict[tuple[Projection, str], dict[int | None, Tensor]] = collections.defaultdict(dict)
    for rest, tensor in block.experts.items():
        if not (match := pattern.fullmatch(rest)):
            raise unused(tensor.name)
        expert, field = int(match[1]) if match[1] else None, match[3] or "weight"
        if not _IGNORED_FIELDS.fullmatch(field):
            key = names[match[2]], _FIELD_SYNONYMS.get(field, field)
            if parts[key].setdefault(expert, tensor) is not tensor:
                raise unused(tensor.name)

    count = 1 + max((i for found in parts.values() for i in found if i is not None), default=-1)
    projections: Projections = collections.defaultdict(dict)
    for (projection, field), found in parts.items():
        projections[projection][field] = _field(found, count)

    needed = _needed_projections(projections, gated)
    for projection, fields in projections.items():
        if projection not in needed:
            raise unused(next(iter(fields.values())).first.name)
    for projection in needed:
        if projection not in projections:
            raise ValueError(
                f"the experts under {block.name} have no {projection} projection; add the shard "
                "that holds it"
            )
    return {projection: projections[projection] for projection in needed}


def _needed_projections(found: Projections, gated: bool | None) -> tuple[Projection, ...]:
    if gated is False or (gated is None and found.keys() <= {"up", "down"}):
        return "up", "down"
    if "interleaved" in found:
        return "interleaved", "down"
    return ("gate_up", "down") if "gate_up" in found else ("gate", "up", "down")


def _field(found: dict[int | None, Tensor], count: int) -> Field:
    index, first = next(iter(found.items()))
    if None in found:
        if len(found) > 1 or not first.shape:
            raise unused(found[None].name)
        return Field((first,), stacked=True)
    for expert in range(count):
        if expert not in found:
            name = re.sub(rf"(experts\.(expert_)?){index}\.", rf"\g<1>{expert}.", first.name)
            raise ValueError(f"the files lack {name}; add the shard that holds it")
        other = found[expert]
        if (other.dtype, other.shape) != (first.dtype, first.shape):
            raise ValueError(
                f"{other.name} is {other.dtype} {list(other.shape)}, but {first.name} is "
                f"{first.dtype} {list(first.shape)}; use a checkpoint whose experts are all alike"
            )
    return Field(tuple(found[expert] for expert in range(count)), stacked=False)


def unflatten(projections: Projections, count: int) -> Projections:
    """View DBRX's matrices `[G * I, H]` as stacks `[G, I, H]`."""

    def stack(field: Field) -> Field:
        tensor = field.first
        if len(tensor.shape) != 2 or not count or tensor.shape[0] % count:
            raise ValueError(
                f"{tensor.name} has the shape {list(tensor.shape)}, which is not the rows of "
                f"{count} experts; correct moe_num_experts in config.json"
            )
        shape = (count, tensor.shape[0] // count, tensor.shape[1])
        return Field((tensor._replace(shape=shape),), stacked=True)

    return {
        projection: {name: stack(field) for name, field in fields.items()}
        for projection, fields in projections.items()
    }


def unused(name: str) -> ValueError:
    """The refusal of a tensor that may change the result."""
    return ValueError(
        f"{name} would change the experts' result, but load_experts does not use it; take a "
        "checkpoint without it, such as the model's BF16 or FP8 one, or read the tensors yourself"
    )
