"""`Parallel`, the user's description of how a layer is split over a mesh."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, get_args

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

AxisNames = Hashable | Sequence[Hashable]
ExchangeName = Literal["all_gather", "all_to_all"]
WEIGHT_FIELDS = ("experts", "width", "fsdp")


class Level(NamedTuple):
    """How tokens cross some of the experts' axes."""

    exchange: ExchangeName | None
    capacity_factor: float | None


def _names(field: str, value: object) -> tuple[Any, ...]:
    names = () if value is None else tuple(value) if isinstance(value, tuple | list) else (value,)
    for name in names:
        if isinstance(name, tuple | PartitionSpec) or not isinstance(name, Hashable):
            raise TypeError(
                f"Parallel's {field} must be an axis name or a tuple of them, but was {value!r}"
            )
    return names


def _refuse_repeats(field: str, names: Sequence[Any]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Parallel's {field} names the axis {name!r} twice; name it once")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parallel:
    """Which mesh axes split a `moe_layer`. Each of the first four takes one name or a tuple.

    Under `jit` the arguments are whole arrays, which the layer brings into this layout. Inside
    `shard_map` they are shards in this layout, and the layer does every collective itself.

    Args:
        tokens: Split the first dimension of `x`, `expert_ids` and `gates`. A `PartitionSpec`
            describes all their leading dimensions.
        experts: Split G of the weights and biases. Ids count the experts of all devices.
        width: Split the experts' width I, which is tensor parallelism.
        fsdp: Split H of both weights, which are gathered for use.
        exchange: How tokens reach the experts on an axis that splits both. None takes the one
            that sends fewer bytes. With a tuple, tokens cross the axes of `experts` one by one,
            each as its entry says. So with `("node", "gpu")` a token reaches a node only once.
        capacity_factor: The size of the buffers, as a multiple of an even share of the rows, or
            None for the worst case. No token is dropped: further rounds serve what does not fit.
            Beside a tuple as `exchange`, it may be a tuple too.
        mesh: By default that of `jax.set_mesh` or of the arguments.

    Example:
        >>> from jax_sgmm import Parallel
        >>> Parallel(tokens=("data", "expert"), experts="expert", fsdp="data").experts
        ('expert',)
    """

    tokens: AxisNames | PartitionSpec = ()
    experts: AxisNames = ()
    width: AxisNames = ()
    fsdp: AxisNames = ()
    exchange: ExchangeName | Sequence[ExchangeName | None] | None = None
    capacity_factor: float | Sequence[float | None] | None = 2.0
    mesh: Mesh | AbstractMesh | None = None

    def __post_init__(self) -> None:
        is_spec = isinstance(self.tokens, PartitionSpec)
        for field in WEIGHT_FIELDS if is_spec else ("tokens", *WEIGHT_FIELDS):
            object.__setattr__(self, field, _names(field, getattr(self, field)))
        for field, names in named_axes(self).items():
            _refuse_repeats(field, names)
        for first, second in itertools.combinations(WEIGHT_FIELDS, 2):
            for name in set(getattr(self, first)) & set(getattr(self, second)):
                raise ValueError(
                    f"Parallel's {first} and {second} both name the axis {name!r}, but one axis "
                    "cannot split two dimensions of a weight; give each field its own axes"
                )
        for field, check in (("exchange", _checked_exchange), ("capacity_factor", _checked_factor)):
            value = getattr(self, field)
            checked = tuple(map(check, value)) if isinstance(value, tuple | list) else check(value)
            object.__setattr__(self, field, checked)
        _check_levels(self)
        if not isinstance(self.mesh, Mesh | AbstractMesh | None):
            raise TypeError(
                f"Parallel's mesh must be a jax.sharding.Mesh or None, but was {self.mesh!r}"
            )


Parallel.__module__ = "jax_sgmm"  # the name that pickles hold


def _checked_exchange(name: object) -> object:
    if not isinstance(name, str | None) or name not in (None, *get_args(ExchangeName)):
        raise ValueError(
            f"Parallel's exchange must be 'all_gather', 'all_to_all' or None, or a tuple of those, "
            f"but has {name!r}"
        )
    return name


def _check_levels(parallel: Parallel) -> None:
    names, factors = parallel.exchange, parallel.capacity_factor
    # Where `experts` names no axes, the weights' types may give them.
    experts = named_axes(parallel)["experts"]
    if isinstance(names, tuple) and (not names or len(experts) not in (0, len(names))):
        raise ValueError(
            f"Parallel's exchange is {names}, but experts is {experts}; give one entry for each "
            "axis of experts, or one name for all"
        )
    if isinstance(factors, tuple) and not (isinstance(names, tuple) and len(names) == len(factors)):
        raise ValueError(
            f"Parallel's capacity_factor is {factors}, but exchange is {names!r}; give one number, "
            "or give both a tuple with one entry for each axis of experts"
        )


def _checked_factor(factor: object) -> float | None:
    if factor is None:
        return None
    problem = f"Parallel's capacity_factor must be a positive number or None, but was {factor!r}"
    if isinstance(factor, bool) or not isinstance(factor, numbers.Real):
        raise TypeError(problem)
    if not float(factor) > 0:
        raise ValueError(problem)
    return None if math.isinf(factor) else float(factor)


def token_entries(parallel: Parallel) -> tuple[tuple[Any, ...], ...]:
    """The axes that split each of the tokens' first dimensions."""
    tokens: Any = parallel.tokens
    if isinstance(tokens, PartitionSpec):
        return tuple(_names("tokens", entry) for entry in tokens)
    return (tokens,) if tokens else ()


def named_axes(parallel: Parallel) -> dict[str, tuple[Any, ...]]:
    """The axes that each field names."""
    of_weights = {field: getattr(parallel, field) for field in WEIGHT_FIELDS}
    return {"tokens": sum(token_entries(parallel), ()), **of_weights}


def levels_of(parallel: Parallel) -> tuple[Level, ...]:
    """A level for each entry of `exchange`, or one for all axes."""
    names, factors = parallel.exchange, parallel.capacity_factor
    names = (names,) if isinstance(names, str | None) else names
    factors = factors if isinstance(factors, Sequence) else (factors,) * len(names)
    return tuple(map(Level, names, factors))
