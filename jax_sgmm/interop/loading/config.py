"""The part of a model's `config.json` that describes one layer's experts."""

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

JsonObject = Mapping[str, object]

_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
# A multimodal model keeps its language model's config under one of these keys.
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
# These hold some more keys of the model that they are in, as DBRX's `ffn_config` does.
_SECTIONS = ("ffn_config", "moe_config")


def bad_value(key: str, value: object, expected: str) -> ValueError:
    """The refusal of a value that has the wrong type or range."""
    return ValueError(
        f"config.json has {key}={reprlib.repr(value)}, which must be {expected}; correct it"
    )


def as_object(key: str, value: object) -> JsonObject:
    """`value` without its null entries, since a null means the same as no entry."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise bad_value(key, value, "a JSON object")
    return {name: entry for name, entry in value.items() if entry is not None}


def as_number(key: str, value: object) -> float:
    """`value`, which must not be negative. A number in quotes counts as that number."""
    try:
        number = float(value) if type(value) in (int, float, str) else math.nan  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        number = math.nan
    if not number >= 0:
        raise bad_value(key, value, "a number that is not negative")
    return number


def as_size(key: str, value: object) -> int:
    """`value`, which must be a whole number."""
    number = as_number(key, value)
    if not number.is_integer() or number >= 2**31:
        raise bad_value(key, value, "a whole number below 2^31")
    return int(number)


class Config(NamedTuple):
    """The config as one layer's experts see it."""

    values: JsonObject  # with the nested configs that apply merged in, and no nulls
    layer: int
    model_types: tuple[str, ...]  # of the whole model first, and of the experts' own part last
    quantization: JsonObject
    nulls: frozenset[str]  # the keys that are null in the experts' own part

    def of_layer(self, key: str) -> object:
        """The value of `key`, or this layer's entry if the value is a list."""
        value = self.values.get(key)
        if not isinstance(value, list):
            return value
        if value and self.layer >= len(value):
            raise bad_value(key, value, f"a list with an entry for layer {self.layer}")
        return value[self.layer] if value else None

    def number(self, key: str, default: float) -> float:
        value = self.of_layer(key)
        return default if value is None else as_number(key, value)

    def sizes(self, keys: Sequence[str]) -> dict[str, int]:
        """Those of `keys` that are stated, with their values."""
        stated = {key: self.of_layer(key) for key in keys}
        return {key: as_size(key, value) for key, value in stated.items() if value is not None}

    def counts(self) -> dict[str, int]:
        """The number of routed experts, under each key that states it."""
        return self.sizes(_COUNT_KEYS)


def config_of(whole: JsonObject, block: str, layer: int) -> Config:
    """The config of the experts whose tensors' names start with `block`.

    As in transformers, a nested text config wins over the config around it. One with a
    `model_type` is a whole model's, so its missing keys have that model's defaults, and not the
    values around it. Only the number of experts and the quantization always reach inward.
    """
    values: JsonObject = {}
    quantization: JsonObject = {}
    model_types = []
    nested: str | None = "config"
    part: JsonObject = {"config": whole}
    while nested is not None:
        nulls, part = _nulls(part[nested]), as_object(nested, part[nested])
        if "model_type" in part:
            if not isinstance(part["model_type"], str):
                raise bad_value("model_type", part["model_type"], "a string")
            if part["model_type"]:
                model_types.append(part["model_type"])
                values = {key: values[key] for key in _COUNT_KEYS if key in values}
        values = _merge(values, part)
        for key in ("compression_config", "quantization_config"):
            quantization = {**quantization, **as_object(key, part.get(key))}
        if "transform_config" in part:
            quantization = {**quantization, "transform_config": part["transform_config"]}
        nested = _nested_model(part, block)
    for key in _SECTIONS:
        nulls |= _nulls(values.get(key))
        values = _merge(values, as_object(key, values.get(key)))
    values = _merge(values, _layer_overrides(values, layer))
    return Config(values, layer, tuple(model_types), quantization, nulls.difference(values))


def _nulls(part: object) -> frozenset[str]:
    entries = part.items() if isinstance(part, dict) else ()
    return frozenset(key for key, value in entries if value is None)


def _states_count(values: JsonObject) -> bool:
    return any(values.get(key) is not None for key in _COUNT_KEYS)


def _merge(outer: JsonObject, inner: JsonObject) -> JsonObject:
    """`inner` over `outer`. An inner count replaces the outer one, whichever keys they use."""
    replaced = _COUNT_KEYS if _states_count(inner) else ()
    return {**{key: value for key, value in outer.items() if key not in replaced}, **inner}


def _nested_model(part: JsonObject, block: str) -> str | None:
    """The key in `part` of the model that holds `block`, such as Qwen3-Omni's talker."""
    outer_modules = re.split(r"(?:layers|blocks?)\.\d", block)[0].split(".")
    named_by_tensors = [
        f"{module.split('_')[0]}_config" for module in outer_modules if module != "language_model"
    ]
    with_experts = [
        key
        for key, value in part.items()
        if key.endswith("_config") and isinstance(value, dict) and _states_count(value)
    ]
    only_one_with_experts = [] if _states_count(part) or with_experts[1:] else with_experts
    for key in (*named_by_tensors, *_TEXT_CONFIGS, *only_one_with_experts):
        if key in part and key not in _SECTIONS:
            return key
    return None


def _layer_overrides(values: JsonObject, layer: int) -> JsonObject:
    """What transformers' `per_layer_config` or NVIDIA's `block_configs` changes for `layer`."""
    for index, overrides in as_object("per_layer_config", values.get("per_layer_config")).items():
        if as_size("per_layer_config", index) == layer:
            return as_object("per_layer_config", overrides)
    blocks = values.get("block_configs", [])
    if not isinstance(blocks, list):
        raise bad_value("block_configs", blocks, "a list")
    return as_object("block_configs", blocks[layer]) if 0 <= layer < len(blocks) else {}
