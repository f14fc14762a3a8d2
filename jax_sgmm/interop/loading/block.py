"""`load_block`, which reads a layer's router and shared expert along with its routed experts."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import PartitionSpec, Sharding
from jax.typing import ArrayLike

from jax_sgmm._src.api.types import LayerActivation
from jax_sgmm._src.core.recipes import RecipeLike
from jax_sgmm.interop.activations import SwiGLUClampedAfter
from jax_sgmm.interop.experts import Experts
from jax_sgmm.interop.loading import load, names, validation
from jax_sgmm.interop.loading.config import Config
from jax_sgmm.interop.loading.families import UNKNOWN
from jax_sgmm.interop.loading.files import Source, Tensor, read_headers
from jax_sgmm.interop.loading.routers import SHARED_COUNT, Router, inexpressible, router_of
from jax_sgmm.interop.loading.routing import routing_options

# The names that models have for each tensor, after that of their block.
_ROUTER = (
    "gate.weight",
    "gate.wg.weight",
    "router.weight",
    "router.gate.weight",
    "router.layer.weight",
)
_SCORE_BIAS = (
    "gate.e_score_correction_bias",
    "gate.expert_bias",
    "gate.moe_statics.e_score_correction_bias",
    "e_score_correction_bias",
    "expert_bias",
    "experts.e_score_correction_bias",
    "moe_statics.e_score_correction_bias",
)
# Only the family can tell that these are added to the scores, and not to the logits.
_AMBIGUOUS_SCORE_BIAS = ("gate.bias", "router_bias")
_SHARED = re.compile(r"(?:shared_experts?|shared_mlp|share_expert)\.(.+)")
_STATISTICS = "tokens_per_expert"

_SYNONYMS = {
    SHARED_COUNT: (SHARED_COUNT, "num_shared_experts", "moe_num_shared_experts"),
    "share_expert_dim": ("share_expert_dim", "share_expert_dims"),
}
_COMBINATION = "shared_expert_combination_strategy"
_SHARED_LIMITS = ("swiglu_limits_shared", "share_expert_swiglu_limit_list")


class BlockWeights(NamedTuple):
    """The weights of a whole block, with None for those that it lacks."""

    experts: Experts
    router: ArrayLike | None = None  # [H, E]
    shared: Experts | None = None
    router_bias: np.ndarray | None = None  # [E]
    score_bias: np.ndarray | None = None  # [E]
    shared_gate: np.ndarray | None = None  # [H, 1]


def load_block(
    folder: Source,
    layer: int,
    *,
    recipe: RecipeLike,
    prefix: str | None,
    sharding: Sharding | PartitionSpec | None,
    activation: LayerActivation | None,
    options: Mapping[str, object],
) -> tuple[BlockWeights, dict[str, object]]:
    """The weights, and `options` with `k` and the model's routing keywords of `MoE` filled in."""
    found = load.find_layer(folder, layer, prefix, needs_family=False, check_model=router_of)
    router, config = router_of(found.config), found.config
    if router is None or found.family is UNKNOWN:
        raise inexpressible(f"no known model_type in config.json describes {found.block.name}")
    options = routing_options(router, config, given=options) | dict(options)

    tensors = _Neighbours(found)
    weight = tensors.take(_ROUTER, True)
    router_bias = tensors.take(["router.bias"], router.router_bias)
    score_bias = tensors.take(*_score_bias(router, config))
    shared_tensors = tensors.take_shared()
    shared_gate = tensors.take(
        ["shared_expert_gate.weight"], router.shared_gate if shared_tensors else False
    )
    tensors.refuse_the_rest()

    experts = load.read_experts(found, recipe, sharding, activation)
    count, _, hidden = experts.w_out.shape
    if activation is None:
        activation = _shared_activation(router, config, experts)
    weights = BlockWeights(
        experts,
        router=_read_matrix(weight, count, hidden),
        shared=_read_shared(shared_tensors, found, router, recipe, activation),
        router_bias=_read_bias(router_bias, count),
        score_bias=_read_bias(score_bias, count),
        shared_gate=_read_matrix(shared_gate, 1, hidden),
    )
    if router.zeroes_other_groups and weights.score_bias is not None:
        _check_groups_exclude(weights.score_bias, options)
    return weights, options


class _Neighbours:
    """The tensors around the routed experts. Each must be taken, since it may change the result."""

    def __init__(self, found: load.FoundLayer):
        self._block = found.block.name
        self._left = {self._block + rest: path for rest, path in found.block.neighbours.items()}
        self._left.pop(self._block + _STATISTICS, None)
        # Granite and Step keep the shared expert beside the block.
        self._layer = "".join(self._block.partition(f".{found.config.layer}.")[:2])
        self._left |= found.checkpoint.locate(lambda name: self._in_shared(name, self._layer))

    @staticmethod
    def _in_shared(name: str, parent: str) -> str | None:
        """The rest of `name`, if it lies in a shared expert that is a child of `parent`."""
        match = name.startswith(parent) and _SHARED.fullmatch(name.removeprefix(parent))
        return match[1] if match else None

    def take(self, choices: Sequence[str], expected: bool | None) -> Tensor | None:
        """The tensor with one of these names. With `expected=None` there may be none."""
        if expected is False:
            return None
        for name in (self._block + rest for rest in choices):
            if name in self._left:
                return read_headers({name: self._left.pop(name)})[name]
        if expected:
            raise ValueError(
                f"the files lack {self._block}{choices[0]}; add the shard that holds it, or read "
                "the experts alone with interop.load_experts"
            )
        return None

    def take_shared(self) -> dict[str, Tensor]:
        """The shared expert's tensors by the rest of their names. One of width 0 has none."""
        rests: dict[str, str] = {}
        for name in self._left:
            if rest := self._in_shared(name, self._block) or self._in_shared(name, self._layer):
                rests.setdefault(rest, name)
        tensors = read_headers({name: self._left.pop(name) for name in rests.values()})
        return {rest: tensors[name] for rest, name in rests.items() if all(tensors[name].shape)}

    def refuse_the_rest(self) -> None:
        if self._left:
            raise inexpressible(f"MoE has no use for {min(self._left)}")


def _score_bias(router: Router, config: Config) -> tuple[Sequence[str], bool | None]:
    """The names that the bias for the choice may have, and whether there must be one."""
    if router.score_bias is None:
        return _SCORE_BIAS, None
    is_off = "use_expert_bias" in router.reads and not config.values.get("use_expert_bias", True)
    return _SCORE_BIAS + _AMBIGUOUS_SCORE_BIAS, router.score_bias and not is_off


def _read_floats(tensor: Tensor, *shapes: tuple[int, ...]) -> np.ndarray:
    if tensor.dtype not in ("BF16", "F16", "F32") or tensor.shape not in shapes:
        raise inexpressible(
            f"{tensor.name} is {tensor.dtype} {list(tensor.shape)}, where the experts call for "
            f"unquantized floats {list(shapes[0])}"
        )
    return tensor.read()


def _read_matrix(tensor: Tensor | None, outputs: int, hidden: int) -> np.ndarray | None:
    return None if tensor is None else _read_floats(tensor, (outputs, hidden)).T


def _read_bias(tensor: Tensor | None, count: int) -> np.ndarray | None:
    """ERNIE stores it as a matrix of one row."""
    return None if tensor is None else _read_floats(tensor, (count,), (1, count)).ravel()


def _shared_activation(router: Router, config: Config, routed: Experts) -> LayerActivation | None:
    if router.shared_activation == "routed":
        return routed.activation
    if router.shared_activation == "swiglu":
        return "swiglu"
    if limit := config.number(_SHARED_LIMITS[0], config.number(_SHARED_LIMITS[1], 0.0)):
        if str(config.values.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise inexpressible("the shared expert's limit is known only for SwiGLU")
        return SwiGLUClampedAfter(limit)
    is_clamped = isinstance(routed.activation, SwiGLUClampedAfter)
    return "swiglu" if is_clamped else routed.activation


def _shared_width(router: Router, config: Config) -> int | None:
    """The width that the config calls for: 0 for no shared expert, and None if it does not say."""
    factors = []
    for key in router.shared_width:
        stated = config.sizes(_SYNONYMS.get(key, [key]))
        if stated or key in config.nulls:
            factors.append(next(iter(stated.values()), 0))
        elif key == router.shared_width[0] and router.has_shared is False:
            return 0
    if not router.shared_width or 0 in factors:
        return 0
    return math.prod(factors) if len(factors) == len(router.shared_width) else None


def _read_shared(
    tensors: dict[str, Tensor],
    found: load.FoundLayer,
    router: Router,
    recipe: RecipeLike,
    activation: LayerActivation | None,
) -> Experts | None:
    config, width = found.config, _shared_width(router, found.config)
    if not tensors:
        if width or (width is None and router.has_shared):
            raise ValueError(
                f"the files lack the shared expert of {found.block.name}; add the shard that holds "
                "it, or read the routed experts alone with interop.load_experts"
            )
        return None
    name = next(iter(tensors.values())).name
    if width == 0:
        raise inexpressible(f"the files have {name}, but config.json calls for no shared expert")
    if _COMBINATION in router.reads and config.values.get(_COMBINATION, "average") != "sum":
        raise inexpressible("it averages the shared and the routed experts' results")

    # With a number before each name, it reads as a stack of one expert.
    numbered = {f"0.{rest}": tensor for rest, tensor in tensors.items()}
    block = names.Block(name.removesuffix(next(iter(tensors))), numbered, {})
    projections = names.by_projection(block, {"linear_gate": "gate"}, found.family.gated)
    load.check_activation(activation, projections, block)
    validation.check_halves_are_biased_alike(projections, block)
    stored = load.stored_forms(projections, found.family, config, recipe)
    loaded = load.read_projections(stored, None)
    validation.check_projections(projections, loaded)
    shared = load.as_experts(stored, loaded, recipe, activation)
    if width not in (None, shared.w_out.shape[1]):
        raise ValueError(
            f"{block.name} has a width of {shared.w_out.shape[1]}, but config.json calls for "
            f"{width}; use the config that belongs to these files"
        )
    return shared


def _check_groups_exclude(bias: np.ndarray, options: Mapping[str, object]) -> None:
    """Refuse a bias under which an expert of another group, with its score of 0, could win."""
    groups, kept, k = (options.get(name) for name in ("groups", "top_groups", "k"))
    if isinstance(groups, int) and isinstance(kept, int) and isinstance(k, int):
        never_negative = [(group >= 0).sum() for group in np.array_split(bias, groups)]
        if sum(sorted(never_negative)[:kept]) < k:
            raise inexpressible("with these biases it may choose experts outside the best groups")
