"""`load_experts`."""

import functools
import itertools
import numbers
import warnings
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_sgmm._src.api.types import LayerActivation
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.recipes import Recipe, RecipeLike, optional_formats
from jax_sgmm.interop.experts import Experts
from jax_sgmm.interop.loading import config as configs
from jax_sgmm.interop.loading import forms
from jax_sgmm.interop.loading.files import INDEX, Checkpoint, Source, open_checkpoint
from jax_sgmm.interop.loading.names import Field, Layer, find_layer

Placement = Any  # a NamedSharding, a device or None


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

    Args:
        folder: With `config.json` and safetensors files, or a list of such files.
        recipe: Quantizes unquantized weights as they load, and is the default of the call. That is
            otherwise `"blockwise"` for FP8 weights and None for all others.
        sharding: Splits the stack of experts, such as `P("expert")`. A process reads only its own.
        activation: In place of the config's.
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
    if isinstance(layer, bool) or not isinstance(layer, numbers.Integral):
        raise TypeError(f"layer must be an integer, but was {layer!r}")
    optional_formats(recipe)
    checkpoint = open_checkpoint(folder)
    found = find_layer(checkpoint, int(layer), prefix)
    count = next(iter(found.projections["down"].values())).shape[0]
    config = configs.of_experts(checkpoint.config or _implied_config(found), count)
    activation = activation or configs.activation_of(config)
    to_recipe = recipe.forward if isinstance(recipe, Recipe) else recipe
    stored = {}
    for name, fields in found.projections.items():
        form, used = forms.form_of(fields, configs.stated_block(config), _is_k_first(found))
        interleaved = name == "gate_up" and config.get("model_type") == "gpt_oss"
        stored[name] = form._replace(interleaved=interleaved, recipe=to_recipe), used
    _check_complete(checkpoint, found, config, count)
    placement = _placement(sharding, count)
    loaded = {name: _load(form, fields, placement) for name, (form, fields) in stored.items()}
    (w_out, b_out), inner = loaded.pop("down"), list(loaded.values())
    w_in, b_in = zip(*inner, strict=True) if inner[1:] else inner[0]
    _check_shapes(found, w_in, w_out, b_in, b_out)
    if caveat := configs.caveat_of(config):
        warnings.warn(caveat, stacklevel=2)
    if recipe is None and all(form.kind == "fp8" for form, _ in stored.values()):
        recipe = "blockwise"
    return Experts(w_in, w_out, b_in if jax.tree.leaves(b_in) else None, b_out, activation, recipe)


def _implied_config(found: Layer) -> configs.Config:
    """For files without a config: the two families whose activation their names give away."""
    names = [field.first.name for field in found.projections["down"].values()]
    if any(name.endswith(("_proj_blocks", "_proj_bias")) for name in names):
        return {"model_type": "gpt_oss"}
    return {"model_type": "deepseek_v4"} if any(n.endswith(".w2.scale") for n in names) else {}


def _is_k_first(found: Layer) -> bool:
    """Whether stacks are `[G, H, 2I]` and `[G, I, H]`, which their transposes cannot seem to be."""
    match [fields["weight"].shape for fields in found.projections.values() if "weight" in fields]:
        case [(_, hidden, both), (_, width, out)]:
            return (hidden, both) == (out, 2 * width)
    return False


def _check_complete(
    checkpoint: Checkpoint, found: Layer, config: configs.Config, count: int
) -> None:
    stated = configs.stated_count(config)
    fields = [field for fields in found.projections.values() for field in fields.values()]
    expected, source = (stated, "config.json") if stated else (found.routed, "the router")
    absent = checkpoint.file_of is None and checkpoint.absent_shard()
    for field in fields:
        if field.shape[0] != (expected or count):
            remedy = f"add the shard {absent}" if absent else "name all files of the layer"
            raise ValueError(
                f"the files have {field.shape[0]} experts like {field.first.name}, but "
                f"{source} has {expected or count}; {remedy}"
            )
    # Without an index, nothing says whether an absent shard holds a bias, or more experts.
    biased = ["bias" in fields for fields in found.projections.values()]
    lacks_bias = not all(biased) and (any(biased) or config.get("model_type") == "gpt_oss")
    if absent and (checkpoint.is_folder or not expected or lacks_bias):
        raise FileNotFoundError(
            f"the shard {absent} is missing, and may hold more of these experts; add it, or load "
            f"a folder with the model's config.json and {INDEX}"
        )


def _check_shapes(found: Layer, w_in: Any, w_out: Any, b_in: Any, b_out: Any) -> None:
    count, width, hidden = w_out.shape
    (name, *_), expected = found.projections, [("down", "bias", b_out, (count, hidden))]
    halves, biases = (part if isinstance(part, tuple) else (part,) for part in (w_in, b_in))
    columns, names = 2 * width // len(halves), (name, "up" if name == "gate" else name)
    for name, weight, bias in itertools.zip_longest(names[: len(halves)], halves, biases):
        shape: Any = (count, hidden, columns)
        expected += [(name, "weight", weight, shape), (name, "bias", bias, (count, columns))]
    for name, field, array, shape in expected:
        if array is not None and array.shape != shape:
            raise ValueError(
                f"{found.projections[name][field].first.name} gives the shape {array.shape}, but "
                f"the down projection {w_out.shape} calls for {shape}; if the weights are packed, "
                "take a checkpoint with 4 bits to an element"
            )


def _placement(sharding: Any, count: int) -> Placement:
    """`sharding`, for arrays of any rank whose first axis is the experts."""
    if sharding is None or isinstance(sharding, jax.Device):
        return sharding
    if not isinstance(sharding, NamedSharding) and getattr(sharding, "num_devices", 0) == 1:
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


def _load(form: forms.Form, fields: dict[str, Field], placement: Placement) -> Any:
    def place(field: Field) -> jax.Array:
        read, experts = functools.cache(field.read), range(field.shape[0])
        if not isinstance(placement, NamedSharding):
            return jax.device_put(read(experts), placement)

        def shard(index: Any) -> Any:
            return read(experts[index[0]])

        return jax.make_array_from_callback(field.shape, placement, shard)

    arrays = {name: place(field) for name, field in fields.items()}
    try:
        return jax.block_until_ready(_convert(form, placement, arrays))
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {fields['weight'].first.name}: {error}") from None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _convert(form: forms.Form, placement: Placement, arrays: dict[str, jax.Array]) -> Any:
    convert: Any = functools.partial(forms.convert, form)
    if isinstance(placement, NamedSharding):
        specs = placement.spec
        convert = jax.shard_map(convert, mesh=placement.mesh, in_specs=specs, out_specs=specs)
    return convert(arrays)
