"""The files of a Hugging Face model, and where a tensor's bytes lie in them."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from jax_sgmm.interop.loading.config import JsonObject, bad_value

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d{1,6})\.safetensors)")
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
    "I64": np.int64,
}


class Tensor(NamedTuple):
    """A tensor that has not been read."""

    name: str
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int

    @property
    def numpy_dtype(self) -> np.dtype:
        if self.dtype not in _DTYPES:
            raise ValueError(
                f"{self.name} has the dtype {self.dtype}, which load_experts does not know; "
                "convert the checkpoint to BF16"
            )
        return np.dtype(_DTYPES[self.dtype])

    def read(self, first: int = 0, count: int | None = None) -> np.ndarray:
        """All of it, or `count` entries of its first axis. `safetensors` cannot give NumPy FP8."""
        dtype = self.numpy_dtype
        shape = self.shape if count is None else (count, *self.shape[1:])
        start = self.offset + first * math.prod(self.shape[1:]) * dtype.itemsize
        data = np.fromfile(self.path, np.uint8, math.prod(shape) * dtype.itemsize, offset=start)
        return data.view(dtype).reshape(shape)


class Checkpoint(NamedTuple):
    """A model's config and the files with its tensors."""

    folder: Path
    config: JsonObject | None
    paths: list[Path]  # with an index, those of other layers may be absent
    file_of: dict[str, Path] | None  # the index, if it chose the files
    is_folder: bool  # otherwise the caller named the files

    def locate(self, wanted: Callable[[str], object]) -> dict[str, Path]:
        """The file of each `wanted` tensor. As in transformers, the index need not list it."""
        indexed = {name: path for name, path in (self.file_of or {}).items() if wanted(name)}
        found: dict[str, Path] = {}
        for path in self.paths:
            names = tensor_names(path) if self.file_of is None else _names_if_readable(path)
            for name in filter(wanted, names):
                if name not in indexed and found.setdefault(name, path) != path:
                    raise ValueError(f"{found[name]} and {path} both hold {name}; remove one")
        return found | indexed

    def left_out(self, wanted: Callable[[str], object]) -> dict[str, Path]:
        """The `wanted` tensors in files of the folder that may be the model's, but are not read.

        Numbered shards of another series are left from an earlier save, and do not count.
        """
        series = {_series(path) for path in self.paths}
        series = series | {None} if self.is_folder else series - {None}
        others = [path for path in _safetensors_in(self.folder) if path not in self.paths]
        places = {
            name: path
            for path in others
            if _series(path) in series
            for name in _names_if_readable(path)
        }
        # For files that were named one by one, their index also knows the shards that are absent.
        if not self.is_folder and (self.folder / INDEX).is_file():
            index = _read_index(self.folder / INDEX)
            if set(self.paths) <= set(index.values()):
                places |= index
        return {name: path for name, path in places.items() if wanted(name)}

    def absent_shard(self) -> str | None:
        """A file that the numbers in the names of the others call for."""
        names = {path.name for path in self.paths}
        for name in sorted(names):
            if numbered := _NUMBERED.fullmatch(name):
                stem, own, rest, total = numbered.groups()
                every = (f"{stem}{i:0{len(own)}}{rest}" for i in range(1, int(total) + 1))
                return next((other for other in every if other not in names), None)
        return None


def open_checkpoint(source: Source) -> Checkpoint:
    """A folder, or safetensors files with any `config.json` beside the first."""
    paths = as_paths(source)
    is_folder = len(paths) == 1 and not paths[0].is_file()
    folder = paths[0] if is_folder else paths[0].parent
    if is_folder and not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} does not exist; for a model's name, pass "
            "huggingface_hub.snapshot_download(name), and for a pattern, glob.glob(pattern)"
        )
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else None
    if not is_folder:
        return Checkpoint(folder, config, paths, None, False)

    main = _main_file(folder, config or {})
    if main is not None and main.suffix == ".json":
        index = _read_index(main)
        return Checkpoint(folder, config, sorted(set(index.values())), index, True)
    paths = _safetensors_in(folder) if main is None else [main]
    if not paths:
        raise FileNotFoundError(f"{folder} has no .safetensors file; download the model's weights")
    return Checkpoint(folder, config, paths, None, True)


def read_headers(places: dict[str, Path]) -> dict[str, Tensor]:
    """The tensors with these names in these files."""
    tensors = {}
    for path in sorted(set(places.values())):
        tensor_names(path)  # `safetensors` checks the file, but does not tell where a tensor starts
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        for name in sorted(name for name in places if places[name] == path):
            if name not in header:
                raise ValueError(
                    f"{path} lacks {name}, which {INDEX} puts there; download it again"
                )
            entry = header[name]
            offset = start + entry["data_offsets"][0]
            tensors[name] = Tensor(name, path, entry["dtype"], tuple(entry["shape"]), offset)
    return tensors


def as_paths(source: Source) -> list[Path]:
    try:
        given = [source] if isinstance(source, str | bytes | os.PathLike) else source
        paths = [Path(os.fsdecode(path)).expanduser() for path in given]
    except TypeError:
        raise TypeError(
            f"folder must be a path, or the paths of safetensors files, but was {source!r}"
        ) from None
    if not paths:
        raise ValueError("folder holds no path; pass a model's folder, or its safetensors files")
    return list(dict.fromkeys(paths))


def _main_file(folder: Path, config: JsonObject) -> Path | None:
    """The file that transformers would start from. A single file wins over an index."""
    named = config.get("transformers_weights")
    if named is None:
        usual = (folder / _SINGLE_FILE, folder / INDEX)
        return next((path for path in usual if path.is_file()), None)
    if not isinstance(named, str):
        raise bad_value("transformers_weights", named, "the name of a file")
    return folder / named


def _safetensors_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.safetensors"))


def _series(path: Path) -> tuple[str, str] | None:
    """The part of its name that a numbered shard shares with the others of its model."""
    numbered = _NUMBERED.fullmatch(path.name)
    return (numbered[1], numbered[3]) if numbered else None


def read_json(path: Path) -> JsonObject:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); download it again") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to read; download it again") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds no JSON object; download it again")
    return value


def _read_index(path: Path) -> dict[str, Path]:
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{path} has no weight_map from tensors to files; download it again")
    paths = {file: path.parent / file for file in set(files.values())}
    return {name: paths[file] for name, file in files.items()}


def tensor_names(path: Path) -> list[str]:
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing; download it")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return list(file.keys())
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or no safetensors file ({error}); download it again"
        ) from None


def _names_if_readable(path: Path) -> list[str]:
    """A file that the layer is not known to need may be absent, or still downloading."""
    try:
        return tensor_names(path)
    except (FileNotFoundError, ValueError):
        return []
