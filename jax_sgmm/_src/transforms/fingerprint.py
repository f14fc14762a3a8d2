"""A digest of a call and of the library, for the key of JAX's persistent compilation cache."""

import dataclasses
import hashlib
from importlib import resources
from importlib.resources.abc import Traversable

from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.transforms.operation import Call


def _digest_of_source(folder: Traversable) -> str:
    """A hash of every module under `folder`, which changes with any release or local edit."""
    digest = hashlib.sha256()
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            digest.update(_digest_of_source(entry).encode())
        elif entry.name.endswith((".py", ".pyc")):
            digest.update(entry.name.encode() + entry.read_bytes())
    return digest.hexdigest()


# Read on import, since the files may be replaced while the process runs.
_SOURCE = _digest_of_source(resources.files("jax_sgmm"))


def _spelled_out(value: object) -> object:
    """`value` with all the fields of its dataclasses, whose own `repr` may omit some."""
    if not dataclasses.is_dataclass(value):
        return value
    fields = [_spelled_out(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return type(value).__name__, fields


def fingerprint(call: Call, backend: Backend) -> str:
    """A hash of the call, the backend and the source, which is the same in every process."""
    facts = (_SOURCE, getattr(backend, "__name__", None), _spelled_out(call))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
