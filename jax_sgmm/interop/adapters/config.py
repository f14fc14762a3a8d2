"""What PEFT's `adapter_config.json` says about the adapters of experts."""

import math
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jax_sgmm.interop.loading.config import JsonObject
from jax_sgmm.interop.loading.files import read_json

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

# Keys that make an adapter something other than an update `a @ b` of the layer's weight.
_VARIANT = re.compile(
    r"use_(?!rslora)\w+|(?!eva_|runtime_)\w+_config|lora_bias|alora_\w+|layer_replication"
)
# Other ways to start, such as PiSSA, subtract the first adapter from the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class AdapterConfig(NamedTuple):
    """A checked config. Its methods take the full name of a module or a parameter."""

    path: Path
    values: JsonObject

    def targets(self, parameter: str) -> bool:
        """Whether `target_parameters` names it."""
        stated = self.values.get("target_parameters") or []
        if not isinstance(stated, list):
            raise self._bad_value("target_parameters", "a list of names")
        return any(f".{parameter}".endswith(f".{target}") for target in stated)

    def rank(self, name: str) -> float:
        return self._number("r", "rank_pattern", name)

    def scale(self, name: str) -> float:
        """What multiplies `a @ b`."""
        rank, alpha = self.rank(name), self._number("lora_alpha", "alpha_pattern", name)
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)

    def has_current_layout(self) -> bool:
        """Before 0.19.1, PEFT took K for N in other stacks than it does today."""
        version = re.match(r"(\d+)\.(\d+)\.(\d+)(\.dev)?", str(self.values.get("peft_version")))
        if version is None:
            return False
        release = tuple(map(int, version.groups()[:3]))
        return release > (0, 19, 1) if version[4] else release >= (0, 19, 1)

    def _number(self, key: str, pattern_key: str, name: str) -> float:
        """As in PEFT, the first pattern that matches the end of the name wins over `key`."""
        patterns = self.values.get(pattern_key) or {}
        if not isinstance(patterns, dict):
            raise self._bad_value(pattern_key, "a JSON object")
        try:
            matching = [p for p in patterns if re.match(rf"(.*\.)?({p})$", name)]
        except re.error:
            raise self._bad_value(pattern_key, "keyed by regular expressions") from None
        number = patterns[matching[0]] if matching else self.values.get(key, 8)
        if not isinstance(number, int | float) or not 0 < number < math.inf:
            raise self._bad_value(pattern_key if matching else key, "positive")
        return number

    def _bad_value(self, key: str, expected: str) -> ValueError:
        value = reprlib.repr(self.values.get(key))
        return ValueError(f"{self.path} has {key}={value}, which must be {expected}; correct it")


def read_config(folder: Path) -> AdapterConfig:
    """The config in `folder`, if it describes plain LoRA."""
    path = folder / CONFIG_FILE
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist; pass a folder that save_adapters or PEFT wrote, or for an "
            "adapter's name, huggingface_hub.snapshot_download(name)"
        )
    values = read_json(path)
    unknown = [key for key, value in values.items() if value and _VARIANT.fullmatch(key)]
    if values.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unknown.append("init_lora_weights")
    if values.get("peft_type") != "LORA":
        unknown.insert(0, "peft_type")
    if unknown:
        raise ValueError(
            f"{path} has {unknown[0]}={reprlib.repr(values.get(unknown[0]))}, but load_adapters "
            "applies only plain LoRA; merge it with PEFT's merge_and_unload, and load that model"
        )
    return AdapterConfig(path, values)


def config_for(base: Path, ranks: Mapping[str, int], stacked: bool) -> JsonObject:
    """The config of adapters of these ranks, for stacks or else for modules. Each scale is 1."""
    rank = min(ranks.values())
    others = {name: other for name, other in ranks.items() if other != rank}
    return {
        "peft_type": "LORA",
        "peft_version": "0.19.1",  # the first that has this layout
        "base_model_name_or_path": str(base.absolute()),
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": others,
        "target_modules": [] if stacked else list(ranks),
        "target_parameters": list(ranks) if stacked else None,
        "inference_mode": True,
    }
