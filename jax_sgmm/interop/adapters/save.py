"""`save_adapters`, which writes a folder that PEFT loads."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from jax_sgmm.interop.adapters.config import CONFIG_FILE, WEIGHTS_FILE, config_for
from jax_sgmm.interop.adapters.factors import KEY_PREFIX, Factors, join, split
from jax_sgmm.interop.adapters.modules import MODULES, Module, module_name
from jax_sgmm.interop.experts import Experts, check_experts, weights_of
from jax_sgmm.interop.exporting.matrix import interleaving
from jax_sgmm.interop.exporting.target import find_target
from jax_sgmm.interop.loading.files import Source, as_paths, open_checkpoint
from jax_sgmm.interop.loading.load import StoredForms

_OTHER_WAYS = "store the LoRA weights with Orbax, or merge them with interop.export_experts"


class _Entry(NamedTuple):
    target: str  # the parameter or module, as the config names it
    wrapper: str  # the module under which PEFT keeps the factors
    factors: Factors


def save_adapters(
    destination: str | os.PathLike[str],
    layers: Mapping[int, Experts],
    *,
    base: Source,
    prefix: str | None = None,
) -> None:
    """Write the experts' adapters, and nothing else of them, as a PEFT folder in float32.

    Adapters in `destination` are replaced once the new ones are whole. Its other files stay.

    Args:
        layers: The experts by the index of their layer.
        base: The model that they adapt, as `load_experts` takes it. So is `prefix`.

    Example:
        >>> import os, pathlib, tempfile, numpy as np, safetensors.numpy
        >>> from jax_sgmm import LoRA, interop
        >>> w = np.ones((1, 4, 4), "float32")
        >>> experts = interop.Experts((w, w), LoRA(w, w[:, :, :2], w[:, :2]))
        >>> with tempfile.TemporaryDirectory() as base:
        ...     _ = pathlib.Path(base, "config.json").write_text('{"model_type": "mixtral"}')
        ...     tensors = {f"layers.0.mlp.experts.0.w{i}.weight": w[0] for i in "123"}
        ...     safetensors.numpy.save_file(tensors, f"{base}/model.safetensors")
        ...     interop.save_adapters(f"{base}/tuned", {0: experts}, base=base)
        ...     sorted(os.listdir(f"{base}/tuned"))
        ['adapter_config.json', 'adapter_model.safetensors']
    """
    if not isinstance(layers, Mapping):
        kind = type(layers).__name__
        raise TypeError(f"layers must be a dict such as {{3: experts}}, but was {kind}")
    paths, folder = as_paths(base), Path(destination).expanduser()
    if folder.resolve() == open_checkpoint(paths).folder.resolve():
        raise ValueError(
            f"destination is {folder}, the folder of base, which would then no longer load without "
            "the adapters; name a folder of their own"
        )
    entries: list[_Entry] = []
    for layer, given in layers.items():
        experts = check_experts(f"layers[{layer}]", given)
        found, stored = find_target(f"layers[{layer}]", experts, paths, layer, prefix)
        model_type = next(iter(found.config.model_types), "")
        module = MODULES.get(model_type)
        if module and module.lost_by_peft:
            raise ValueError(
                "PEFT fails to load the adapters of experts in a model of the type "
                f"{model_type!r}, even its own; {_OTHER_WAYS}"
            )
        if module:
            entries += _of_stacks(experts, module, module_name(module, found))
        else:
            entries += _of_linears(experts, stored, model_type)
    if not entries:
        raise ValueError(
            "layers has no LoRA weight; call moe.add_adapters first, or write trained weights with "
            "interop.export_experts"
        )

    tensors = {}
    for target, wrapper, factors in entries:
        for name, tensor in zip(("lora_A", "lora_B"), factors.to_peft(), strict=True):
            if not np.isfinite(tensor).all():
                raise ValueError(
                    f"the adapter of {target} is not finite; save a state from before the run "
                    "diverged"
                )
            tensors[f"{KEY_PREFIX}{wrapper}.{name}.weight"] = tensor
    ranks = {entry.target: entry.factors.rank for entry in entries}
    config = config_for(found.checkpoint.folder, ranks, stacked=module is not None)
    weights = safetensors.numpy.save(tensors, {"format": "pt", "model_type": model_type})
    _write(folder, json.dumps(config, indent=2).encode(), weights)


def _of_stacks(experts: Experts, module: Module, name: str) -> Iterator[_Entry]:
    """PEFT wraps the module once for each stack, so the first lies in the second's `base_layer`."""
    *halves, down = map(Factors.of, weights_of(experts).values())
    inner = join(*halves) if len(halves) == 2 else halves[0]
    width = down.a.shape[1]
    inner_name = "up_proj" if inner.b.shape[2] == width else "gate_up_proj"
    if module.interleaved:
        inner = inner.columns(interleaving(width))
    if module.transposed:
        inner, down = inner.transposed(), down.transposed()
    if inner.rank:
        yield _Entry(f"{name}.{inner_name}", f"{name}.base_layer" if down.rank else name, inner)
    if down.rank:
        yield _Entry(f"{name}.down_proj", name, down)


def _of_linears(experts: Experts, stored: StoredForms, model_type: str) -> Iterator[_Entry]:
    """A model that runs its own code has a `torch.nn.Linear` under the name of each tensor."""
    *inner, down = map(Factors.of, weights_of(experts).values())
    if len(inner) != len(stored) - 1:
        inner = [join(*inner)] if len(inner) == 2 else list(split(inner[0]))
    for (form, fields), factors in zip(stored.values(), [*inner, down], strict=True):
        if fields["weight"].stacked or form.interleaved:
            raise ValueError(
                f"save_adapters does not know the module that holds {fields['weight'].first.name} "
                f"in a model of the type {model_type!r}; {_OTHER_WAYS}"
            )
        for index, tensor in enumerate(fields["weight"].tensors if factors.rank else ()):
            name = tensor.name.rpartition(".")[0]
            yield _Entry(name, name, Factors(factors.a[index, None], factors.b[index, None]))


def _write(folder: Path, config: bytes, weights: bytes) -> None:
    """Replace both files. No reader ever finds weights beside the config of others."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        stage = Path(temporary)
        for name, data in ((WEIGHTS_FILE, weights), (CONFIG_FILE, config)):
            with (stage / name).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())

        # A later save of the same run needs only this one atomic step.
        moves = [(stage / WEIGHTS_FILE, folder / WEIGHTS_FILE)]
        if not (folder / CONFIG_FILE).is_file() or (folder / CONFIG_FILE).read_bytes() != config:
            old = [name for name in (CONFIG_FILE, WEIGHTS_FILE) if (folder / name).is_file()]
            away = [(folder / name, stage / f"old_{name}") for name in old]
            moves = [*away, *moves, (stage / CONFIG_FILE, folder / CONFIG_FILE)]
        with contextlib.ExitStack() as undo:
            for source, target in moves:
                os.replace(source, target)
                undo.callback(os.replace, target, source)
            undo.pop_all()
