"""`load_adapters`, which reads one layer's adapters from a folder of PEFT."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors
from jax.sharding import NamedSharding, PartitionSpec

from jax_sgmm._src.api.lora import LoRA
from jax_sgmm._src.core.activations import ClampedSwiGLU, find_activation
from jax_sgmm.interop.adapters.config import WEIGHTS_FILE, AdapterConfig, read_config
from jax_sgmm.interop.adapters.factors import KEY_PREFIX, Factors, join, split, stack
from jax_sgmm.interop.adapters.modules import MODULES, Module
from jax_sgmm.interop.experts import (
    Experts,
    Stack,
    adapters_of,
    base_of,
    check_experts,
    weights_of,
    with_weights,
)
from jax_sgmm.interop.exporting.matrix import interleaving
from jax_sgmm.interop.loading import names
from jax_sgmm.interop.loading.files import Tensor, read_headers, tensor_names
from jax_sgmm.interop.loading.load import check_choice

Shapes = Mapping[names.Projection, tuple[int, int]]  # K and N of each projection that may be named

_ANY_LAYER = names.expert_pattern(r"\d+")


class _Adapters:
    """The tensors of one layer's experts. Each must be taken, since it changes their result."""

    def __init__(self, config: AdapterConfig, tensors: Mapping[str, Tensor]):
        self.config = config
        self.left = {name.removeprefix(KEY_PREFIX): tensor for name, tensor in tensors.items()}

    def has(self, wrapper: str) -> bool:
        return f"{wrapper}.lora_A.weight" in self.left

    def take(self, wrapper: str, target: str, count: int, *shapes: tuple[int, int]) -> Factors:
        """The scaled factors of `count` experts, whose K and N must be one of `shapes`."""
        keys = [f"{wrapper}.lora_{factor}.weight" for factor in "AB"]
        if absent := [key for key in keys if key not in self.left]:
            raise ValueError(f"the adapters lack {absent[0]}, which {target} needs; save them anew")
        lora_a, lora_b = map(self.left.pop, keys)
        rows = count * self.config.rank(target)
        expected = [((rows, k), (n, rows)) for k, n in shapes]
        if (lora_a.shape, lora_b.shape) not in expected:
            raise ValueError(
                f"the adapter of {target} has the shapes {lora_a.shape} and {lora_b.shape}, but "
                f"these experts and its config call for {' and '.join(map(str, expected[0]))}; "
                "pass the experts of the model that it was trained on"
            )
        a, b = Factors.from_peft(lora_a.read(), lora_b.read(), count)
        return Factors(a, b * self.config.scale(target))


def load_adapters(
    experts: Experts,
    folder: str | os.PathLike[str],
    layer: int,
    *,
    prefix: str | None = None,
    model_type: str | None = None,
) -> Experts:
    """`experts`, with the adapters that a PEFT folder has for the routed experts of `layer`.

    PEFT's scale is multiplied into `b`. A layer that the folder does not adapt stays as it is.
    Adapters of other modules, such as attention, the router or a shared expert, are not read.

    Args:
        experts: As `load_experts` gives them, with any recipe and sharding.
        prefix: How the modules' names start, if the folder adapts several models.
        model_type: That of the model's `config.json`. It is needed only if a refusal asks for it.

    Example:
        >>> import pathlib, tempfile, numpy as np, safetensors.numpy
        >>> from jax_sgmm import interop
        >>> w, name = np.ones((1, 4, 4), "float32"), "base_model.model.layers.0.mlp.experts.0.w2"
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     config = '{"peft_type": "LORA", "r": 4, "lora_alpha": 8}'
        ...     _ = pathlib.Path(folder, "adapter_config.json").write_text(config)
        ...     tensors = {f"{name}.lora_{factor}.weight": w[0] for factor in "AB"}
        ...     safetensors.numpy.save_file(tensors, f"{folder}/adapter_model.safetensors")
        ...     experts = interop.load_adapters(interop.Experts((w, w), w), folder, 0)
        >>> experts.w_out.b[0, 0].tolist()
        [2.0, 2.0, 2.0, 2.0]
    """
    experts = check_experts("experts", experts)
    check_choice(layer, prefix)
    if layer < 0:
        raise ValueError(f"layer must count from 0, but was {layer}")
    if adapters_of(experts):
        raise ValueError("experts has adapters already; pass them as load_experts gives them")
    config = read_config(Path(folder).expanduser())
    path = config.path.with_name(WEIGHTS_FILE)
    block, tensors = _find_block(path, layer, prefix)
    if not tensors:
        return experts

    weights, adapters = weights_of(experts), _Adapters(config, tensors)
    count, width, hidden = experts.w_out.shape
    inner: Shapes = {"up": (hidden, width)}
    if "gate" in weights or weights["w_in"].shape[2] != width:
        inner = {"gate": (hidden, width), "up": (hidden, width), "gate_up": (hidden, 2 * width)}
    shapes: Shapes = {**inner, "down": (width, hidden)}
    if adapters.has(f"{block}experts"):
        module = _module(experts, model_type, path)
        found = _take_stacks(adapters, f"{block}experts", module, count, shapes)
    else:
        found = _take_linears(adapters, block, count, shapes)
    if adapters.left:
        raise ValueError(
            f"{min(adapters.left)} would change these experts, but load_adapters does not use it; "
            "merge the adapters with PEFT's merge_and_unload, and load that model"
        )

    changes = {
        name: _on_devices(base_of(weights[name]), factors)
        for name, factors in _by_weight(found, "gate" in weights, count, shapes).items()
        if factors.rank
    }
    return with_weights(experts, changes)


def _find_block(path: Path, layer: int, prefix: str | None) -> tuple[str, dict[str, Tensor]]:
    """The name of the block that holds the layer's experts, and their tensors if they have any."""
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist; download it, or save the adapters with safe_serialization=True"
        )
    keys = {key.removeprefix(KEY_PREFIX): key for key in tensor_names(path)}
    chosen = [
        name
        for name in keys
        if _ANY_LAYER.fullmatch(name)
        and (name.startswith(prefix) if prefix else names.in_language_model(name))
    ]
    if not chosen:
        under = f" under prefix={prefix!r}" if prefix else ""
        raise ValueError(
            f"{path} has no adapter of routed experts{under}, so load_adapters would change "
            "nothing; pass the folder of adapters that were trained for the experts"
        )
    matches = list(filter(None, map(names.expert_pattern(str(layer)).fullmatch, chosen)))
    blocks = sorted({match[1] for match in matches})
    if blocks[1:]:
        raise ValueError(
            f"layer {layer} has adapters under each of {blocks}; choose one with prefix="
        )
    return "".join(blocks), read_headers({keys[match[0]]: path for match in matches})


def _module(experts: Experts, model_type: str | None, path: Path) -> Module:
    """How the stacks lie in memory. `save_adapters` records the model's type, but PEFT does not."""
    with safetensors.safe_open(path, "numpy") as file:
        model_type = model_type or (file.metadata() or {}).get("model_type")
    if model_type:
        if module := MODULES.get(model_type):
            return module
        raise ValueError(
            f"load_adapters does not know the stacks of model_type {model_type!r}; name a type "
            "that stores them alike, such as 'qwen3_moe' (halves) or 'gpt_oss' (interleaved)"
        )
    # Only gpt-oss interleaves gate and up, and it has biases.
    if experts.b_in is None:
        return Module(transposed=experts.gates_on_input)
    named = None if callable(experts.activation) else find_activation(experts.activation)
    if isinstance(experts.w_in, tuple) and named == find_activation(ClampedSwiGLU()):
        return Module(interleaved=True)
    raise ValueError(
        f"{path} does not say whether gate and up are interleaved, as some experts with biases "
        "have them; pass the model_type of the model's config.json as model_type="
    )


def _take_stacks(
    adapters: _Adapters, name: str, module: Module, count: int, shapes: Shapes
) -> dict[names.Projection, Factors]:
    """The adapters of the module's stacks. Of two, the first lies in the second's `base_layer`."""
    stacks: list[names.Projection] = ["gate_up" if "gate_up" in shapes else "up", "down"]
    targeted = [each for each in stacks if adapters.config.targets(f"{name}.{each}_proj")]
    found = {}
    for each, wrapper in zip(reversed(targeted), (name, f"{name}.base_layer"), strict=False):
        k, n = shapes[each]
        found[each] = adapters.take(wrapper, f"{name}.{each}_proj", count, (k, n), (n, k))

    # Whether PEFT took K for N depends on its version, but any stack that is not square shows it.
    shown = {
        factors.a.shape[1] != shapes[each][0]
        for each, factors in found.items()
        if shapes[each][0] != shapes[each][1]
    }
    if found and (len(shown) > 1 or not (shown or adapters.config.has_current_layout())):
        raise ValueError(
            f"the adapters of {name} may be transposed, as PEFT before 0.19.1 has some; merge them "
            "with the version of PEFT that wrote them, and load that model"
        )
    if shown.pop() if shown else module.transposed:
        found = {each: factors.transposed() for each, factors in found.items()}
    if module.interleaved and "gate_up" in found:
        found["gate_up"] = found["gate_up"].columns(np.argsort(interleaving(shapes["up"][1])))
    return found


def _take_linears(
    adapters: _Adapters, block: str, count: int, shapes: Shapes
) -> dict[names.Projection, Factors]:
    """The adapters of single experts' projections. An expert that has none gets zeros."""
    pattern = re.compile(rf"({re.escape(block)}experts\.(?:expert_)?(\d+)\.(\w+))\.lora_A\.weight")
    found: dict[names.Projection, list[Factors]] = {}
    for match in filter(None, map(pattern.fullmatch, list(adapters.left))):
        name, expert, projection = match[1], int(match[2]), names.PROJECTIONS.get(match[3])
        if projection and projection in shapes and expert < count:
            members = found.setdefault(projection, [Factors.none(1, *shapes[projection])] * count)
            members[expert] = adapters.take(name, name, 1, shapes[projection])
    return {projection: stack(members) for projection, members in found.items()}


def _by_weight(
    found: Mapping[names.Projection, Factors], has_halves: bool, count: int, shapes: Shapes
) -> dict[str, Factors]:
    """The factors under the names of `weights_of`."""
    every = {name: found.get(name) or Factors.none(count, *shapes[name]) for name in shapes}
    if "gate" not in shapes:
        return {"w_in": every["up"], "w_out": every["down"]}
    if not has_halves:
        w_in = found.get("gate_up") or join(every["gate"], every["up"])
        return {"w_in": w_in, "w_out": every["down"]}
    gate, up = split(found["gate_up"]) if "gate_up" in found else (every["gate"], every["up"])
    return {"gate": gate, "up": up, "w_out": every["down"]}


def _on_devices(base: Stack, factors: Factors) -> LoRA:
    """Each expert's factors go where its base is."""
    leaf = jax.tree.leaves(base)[0]
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    sharding = leaf.sharding if is_concrete and leaf.committed else None
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
    return LoRA(base, *jax.device_put(tuple(factors), sharding))
