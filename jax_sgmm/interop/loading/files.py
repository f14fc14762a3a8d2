"""The files of a Hugging Face model, and where a tensor's bytes lie in them."""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

INDEX = "model.safetensors.index.json"
_DTYPES = {
    "BF16": jnp.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
}


class Tensor(NamedTuple):
    """A tensor that has not been read."""

    name: str
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int

    def read(self, first: int = 0, count: int | None = None) -> np.ndarray:
        """All of it, or `count` entries of its first axis. The library cannot give NumPy FP8."""
        if self.dtype not in _DTYPES:
            raise ValueError(
                f"{self.name} has the dtype {self.dtype}, which load_experts does not know; "
                "convert the checkpoint to BF16"
            )
        dtype = np.dtype(_DTYPES[self.dtype])
        shape = self.shape if count is None else (count, *self.shape[1:])
        start = self.offset + first * math.prod(self.shape[1:]) * dtype.itemsize
        data = np.fromfile(self.path, np.uint8, math.prod(shape) * dtype.itemsize, offset=start)
        return data.view(dtype).reshape(shape)


class Checkpoint(NamedTuple):
    """A model's config and the files with its tensors."""

    folder: Path
    config: dict[str, Any] | None  # None only for files that were named one by one
    paths: list[Path]
    file_of: dict[str, str] | None  # the index, if there is one
    is_folder: bool

    def tensors(self, wanted: Callable[[str], object]) -> dict[str, Tensor]:
        """The `wanted` tensors by name. With an index, no other file is opened."""
        places = {n: self.folder / file for n, file in (self.file_of or {}).items() if wanted(n)}
        paths = self.paths if self.file_of is None else sorted(set(places.values()))
        found: dict[str, Tensor] = {}
        for path in paths:
            for tensor in _header(path, wanted):
                is_stale = places.get(tensor.name, path) != path
                if not is_stale and (other := found.setdefault(tensor.name, tensor)).path != path:
                    raise ValueError(f"{other.path} and {path} both hold {tensor.name}; remove one")
        for name in sorted(places.keys() - found):
            raise ValueError(
                f"{places[name]} lacks {name}, which {INDEX} puts there; download it again"
            )
        return found

    def absent_shard(self) -> str | None:
        """A file that the names of the others call for."""
        names = {path.name for path in self.paths}
        for name in sorted(names):
            if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,5})\.safetensors)", name):
                stem, own, rest, total = numbered.groups()
                every = (f"{stem}{i:0{len(own)}}{rest}" for i in range(1, int(total) + 1))
                return next((other for other in every if other not in names), None)
        return None


def open_checkpoint(source: Source) -> Checkpoint:
    """A folder, or safetensors files with any `config.json` beside the first."""
    given = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(given, Sequence) or not given:
        raise TypeError(f"folder must be a path or a list of safetensors files, but was {source!r}")
    paths = list(dict.fromkeys(Path(path).expanduser() for path in given))
    if len(paths) > 1 or paths[0].is_file():
        config = paths[0].with_name("config.json")
        return Checkpoint(
            config.parent, _read_json(config) if config.exists() else None, paths, None, False
        )
    folder = paths[0]
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} does not exist; for a model's name, pass "
            "huggingface_hub.snapshot_download(name)"
        )
    file_of = None
    if (folder / INDEX).exists():
        file_of = _read_json(folder / INDEX).get("weight_map")
        if not isinstance(file_of, dict):
            raise ValueError(f"{folder / INDEX} has no weight_map; download it again")
    paths = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if not paths and file_of is None:
        raise FileNotFoundError(f"{folder} has no .safetensors file; download the model's weights")
    return Checkpoint(folder, _read_json(folder / "config.json"), paths, file_of, True)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} is missing; download it with the weights") from None
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); download it again") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds no JSON object; download it again")
    return value


def _header(path: Path, wanted: Callable[[str], object]) -> list[Tensor]:
    """The library checks the file, but does not tell where a tensor starts."""
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing; download it")
    try:
        with safetensors.safe_open(path, "numpy") as checked:
            names = list(filter(wanted, checked.keys()))
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or no safetensors file ({error}); download it again"
        ) from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    entries = ((name, header[name]) for name in names)
    return [
        Tensor(name, path, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
        for name, entry in entries
    ]
