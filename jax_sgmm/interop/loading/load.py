"""`load_experts`, which runs the steps of loading and places the arrays on devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_sgmm._src.api.types import LayerActivation
from jax_sgmm._src.core import checks, meshes
from jax_sgmm._src.core.activations import find_activation
from jax_sgmm._src.core.recipes import Recipe, RecipeLike, optional_formats
from jax_sgmm.interop.experts import Experts
from jax_sgmm.interop.loading import forms, names, validation
from jax_sgmm.interop.loading.activation import activation_of
from jax_sgmm.interop.loading.config import Config, config_of
from jax_sgmm.interop.loading.families import UNKNOWN, Family, family_of
from jax_sgmm.interop.loading.files import Checkpoint, Source, open_checkpoint
from jax_sgmm.interop.loading.quantization import quantization_of

Placement: TypeAlias = NamedSharding | jax.Device | None

StoredForms: TypeAlias = dict[names.Projection, tuple[forms.Form, names.Fields]]

_Part = TypeVar("_Part")


class FoundLayer(NamedTuple):
    """Where a layer's experts lie, and what describes them."""

    checkpoint: Checkpoint
    block: names.Block
    config: Config
    family: Family


def load_experts(
    folder: Source,
    layer: int,
    *,
    recipe: RecipeLike = None,
    sharding: Sharding | PartitionSpec | jax.Device | None = None,
    activation: LayerActivation | None = None,
    prefix: str | None = None,
) -> Experts:
    """Read one layer's routed experts, and only their bytes, from a Hugging Face model.

    The config's `model_type` says what the experts compute. For an unknown one, and for files with
    no config, `activation` must say it. A config with no `model_type` is taken at its word.

    Args:
        folder: With `config.json` and safetensors files, or any iterable of such files.
        recipe: Quantizes unquantized weights as they load, and is the default of the call. That is
            otherwise `"blockwise"` for FP8 weights and None for all others.
        sharding: Splits the stack of experts, such as `P("expert")`. A process reads only its own.
        activation: In place of the model's own.
        prefix: How the tensors' names start, if the folder holds several models.

    Example:
        >>> import pathlib, tempfile, numpy as np, safetensors.numpy
        >>> from jax_sgmm import interop
        >>> names = [f"layers.0.mlp.experts.{e}.w{i}.weight" for e in "01" for i in "123"]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "config.json").write_text('{"num_experts": 2}')
        ...     tensors = {name: np.eye(4, dtype="float32") for name in names}
        ...     safetensors.numpy.save_file(tensors, f"{folder}/model.safetensors")
        ...     experts = interop.load_experts(folder, 0)
        >>> experts.count, experts(np.ones((3, 4)), [[0], [1], [1]], np.ones((3, 1))).shape
        (2, (3, 4))
    """
    optional_formats(recipe)
    found = find_layer(folder, layer, prefix, needs_family=activation is None)
    return read_experts(found, recipe, sharding, activation)


def find_layer(
    folder: Source,
    layer: int,
    prefix: str | None,
    needs_family: bool,
    check_model: Callable[[Config], object] | None = None,
) -> FoundLayer:
    """The block with the routed experts of `layer`. `check_model` may refuse the model first."""
    check_choice(layer, prefix)
    layer, checkpoint = int(layer), open_checkpoint(folder)
    # A family that cannot be served says why, even if its tensors have names of their own.
    config = config_of(checkpoint.config or {}, prefix or "", layer)
    family_of(config)
    if check_model:
        check_model(config)

    block = names.find_block(checkpoint, layer, prefix)
    config = config_of(checkpoint.config or {}, block.name, layer)
    return FoundLayer(checkpoint, block, config, _family(checkpoint, block, config, needs_family))


def check_choice(layer: object, prefix: object) -> None:
    """Check the arguments that choose among the layers and models of a folder."""
    checks.as_integer("layer", layer)
    if not isinstance(prefix, str | None):
        raise TypeError(f"prefix must be a string such as 'model.', but was {prefix!r}")


def projections_of(found: FoundLayer) -> names.Projections:
    """The tensors of each projection, as stacks over the experts."""
    family, counts = found.family, found.config.counts().values()
    projections = names.by_projection(found.block, family.names, family.gated)
    return names.unflatten(projections, max(counts, default=0)) if family.flattened else projections


def checked_forms(
    found: FoundLayer, projections: names.Projections, recipe: RecipeLike
) -> StoredForms:
    """The `stored_forms` of routed experts whose tensors are complete and leave no doubt."""
    checkpoint, block, config, family = found
    stored = stored_forms(projections, family, config, recipe)
    validation.check_layout_is_known(family, config, projections, stored["down"][0].k_first)
    validation.check_complete(checkpoint, block, projections, family, config)
    return stored


def read_experts(
    found: FoundLayer,
    recipe: RecipeLike,
    sharding: Sharding | PartitionSpec | jax.Device | None,
    activation: LayerActivation | None,
) -> Experts:
    """The routed experts. The other arguments are those of `load_experts`."""
    _, block, config, family = found
    projections = projections_of(found)
    if activation is None:
        activation = activation_of(family, config, _is_gated(projections))
    check_activation(activation, projections, block)
    stored = checked_forms(found, projections, recipe)
    count = projections["down"]["weight"].shape[0]
    identity_ids = range(count, count + _identity_count(family, config))

    loaded = read_projections(stored, _placement(sharding, count))
    validation.check_shapes(projections, loaded, family, config)
    return dataclasses.replace(
        as_experts(stored, loaded, recipe, activation),
        gates_on_input=family.gates_on_input,
        identity_ids=identity_ids,
    )


def read_projections(
    stored: StoredForms, placement: Placement
) -> dict[names.Projection, forms.Loaded]:
    """Each projection's weights and biases, on their devices."""
    return {name: _load(form, fields, placement) for name, (form, fields) in stored.items()}


def as_experts(
    stored: StoredForms,
    loaded: dict[names.Projection, forms.Loaded],
    recipe: RecipeLike,
    activation: LayerActivation | None,
) -> Experts:
    """The projections as one layer, whose recipe by default suits their forms."""
    if recipe is None and all(form.kind == "fp8" for form, _ in stored.values()):
        recipe = "blockwise"
    *inner, down = loaded.values()
    biases = [bias for projection in inner for bias in projection.biases]
    return Experts(
        w_in=_one_or_pair([weight for projection in inner for weight in projection.weights]),
        w_out=down.weights[0],
        b_in=_one_or_pair(biases) if biases else None,
        b_out=down.biases[0] if down.biases else None,
        activation=activation,
        recipe=recipe,
    )


def _family(
    checkpoint: Checkpoint, block: names.Block, config: Config, needs_family: bool
) -> Family:
    """The family, which may be `UNKNOWN` unless the caller needs it."""
    if checkpoint.config is None:
        family, cause = UNKNOWN, f"{checkpoint.folder / 'config.json'} is missing"
    elif config.model_types and names.TOWER.search(block.name):
        family, cause = UNKNOWN, f"{block.name} is not part of the language model"
    else:
        family = family_of(config)
        cause = f"config.json has the unknown model_type {' / '.join(config.model_types)!r}"
    if family is UNKNOWN and needs_family:
        raise ValueError(
            f"{cause}, so load_experts does not know what these experts compute; find their "
            "function in the model's code, and pass it as activation=, such as 'swiglu'"
        )
    return family


def _is_gated(projections: names.Projections) -> bool:
    return list(projections) != ["up", "down"]


def check_activation(
    activation: LayerActivation | None, projections: names.Projections, block: names.Block
) -> None:
    """A named activation must suit the projections. A function's shapes are checked at the call."""
    named = None if callable(activation) else find_activation(activation)
    gated = _is_gated(projections)
    if named is not None and named.gated and not gated:
        raise ValueError(
            f"activation {activation!r} is gated, but the experts under {block.name} have no gate "
            "projection; add the shard that holds it, or pass an activation such as 'silu'"
        )
    if named is not None and gated and not named.gated:
        raise ValueError(
            f"activation {activation!r} is not gated, but the experts under {block.name} have a "
            "gate projection; pass a gated one, such as 'swiglu' or 'geglu'"
        )


def stored_forms(
    projections: names.Projections, family: Family, config: Config, recipe: RecipeLike
) -> StoredForms:
    """Each projection's form, with the fields that the form reads."""
    quantization = quantization_of(config.quantization)
    forward = recipe.forward if isinstance(recipe, Recipe) else recipe
    stored = {}
    for name, fields in projections.items():
        k_first = name == "down" if family.flattened else _is_k_first(projections)
        form, used = forms.form_of(fields, quantization, k_first)
        stored[name] = form._replace(interleaved=name == "interleaved", recipe=forward), used
    return stored


def _is_k_first(projections: names.Projections) -> bool:
    """Whether fused stacks are `[G, H, 2I]` and `[G, I, H]`. Their transposes never fit that."""
    if "up" in projections:
        return False
    match [fields["weight"].shape for fields in projections.values() if "weight" in fields]:
        case [(_, hidden, gate_and_up), (_, width, out)]:
            return (hidden, gate_and_up) == (out, 2 * width)
    return False


def _identity_count(family: Family, config: Config) -> int:
    """How many of LongCat's experts have no weights, and return their input."""
    count = config.sizes(["zero_expert_num"]).get("zero_expert_num", family.identity_experts)
    if count and config.values.get("zero_expert_type", "identity") != "identity":
        raise ValueError(
            "config.json has a zero_expert_type other than 'identity'; remove zero_expert_num to "
            "load the experts with weights, and add the others' results yourself"
        )
    return count


def _one_or_pair(parts: list[_Part]) -> _Part | tuple[_Part, _Part]:
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


def _placement(sharding: Sharding | PartitionSpec | jax.Device | None, count: int) -> Placement:
    """`sharding`, for arrays of any rank whose first axis is the experts."""
    if sharding is None or isinstance(sharding, jax.Device):
        return sharding
    if isinstance(sharding, jax.sharding.SingleDeviceSharding):
        return next(iter(sharding.device_set))
    if isinstance(sharding, PartitionSpec):
        if jax.sharding.get_mesh().empty:
            raise ValueError("sharding is a PartitionSpec; use jax.set_mesh, or a NamedSharding")
        sharding = NamedSharding(jax.sharding.get_mesh(), sharding)
    if not isinstance(sharding, NamedSharding):
        raise TypeError(
            f"sharding must be a NamedSharding, a spec or a device, but was {sharding!r}"
        )
    first, *others = sharding.spec or [None]
    if any(others) or count % meshes.shard_count(sharding.mesh, meshes.axes_of(first)):
        raise ValueError(
            f"sharding is {sharding.spec}, but must split only the {count} experts, and evenly; "
            "moe_layer's parallel can split the other dimensions"
        )
    return NamedSharding(sharding.mesh, PartitionSpec(first))


def _load(form: forms.Form, fields: names.Fields, placement: Placement) -> forms.Loaded:
    def place(field: names.Field) -> jax.Array:
        read, experts = functools.cache(field.read), range(field.shape[0])
        if not isinstance(placement, NamedSharding):
            return jax.device_put(read(experts), placement)

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            return read(experts[index[0]] if index else experts)

        return jax.make_array_from_callback(field.shape, placement, shard)

    arrays = {name: place(field) for name, field in fields.items()}
    try:
        return jax.block_until_ready(_convert(form, placement, arrays))
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {fields['weight'].first.name}: {error}") from None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _convert(form: forms.Form, placement: Placement, arrays: dict[str, jax.Array]) -> forms.Loaded:
    convert = functools.partial(forms.convert, form)
    if not isinstance(placement, NamedSharding):
        return convert(arrays)
    specs = placement.spec
    return jax.shard_map(convert, mesh=placement.mesh, in_specs=specs, out_specs=specs)(arrays)
