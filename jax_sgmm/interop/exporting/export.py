"""`export_experts`, which gives a layer's experts the names, layout and form of a checkpoint."""

from collections.abc import Iterator, Sequence

import numpy as np

from jax_sgmm._src.core import checks
from jax_sgmm._src.core.formats import F32
from jax_sgmm.interop.experts import Experts, adapters_of, check_experts, weights_of
from jax_sgmm.interop.exporting import encoding
from jax_sgmm.interop.exporting.matrix import Matrix, concatenate, interleaving, matrices
from jax_sgmm.interop.exporting.target import find_target
from jax_sgmm.interop.loading.files import Source
from jax_sgmm.interop.loading.forms import Form
from jax_sgmm.interop.loading.load import StoredForms
from jax_sgmm.interop.loading.names import Field, Fields, Projection


def export_experts(
    experts: Experts, folder: Source, layer: int, *, prefix: str | None = None
) -> dict[str, np.ndarray]:
    """The tensors of a layer's routed experts, with the names, layout and form that `folder` has.

    This is the inverse of `load_experts`, and writes no file. Weights that are in the folder's form
    keep their bits, and others are rounded to it. Adapters are merged into an unquantized form.

    Args:
        folder: The model, as `load_experts` takes it. So are `layer` and `prefix`.

    Example:
        >>> import pathlib, tempfile, numpy as np, safetensors.numpy
        >>> from jax_sgmm import interop
        >>> names = [f"layers.0.mlp.experts.0.w{i}.weight" for i in "123"]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "config.json").write_text('{"num_experts": 1}')
        ...     tensors = {name: np.eye(2, dtype="float16") for name in names}
        ...     safetensors.numpy.save_file(tensors, f"{folder}/model.safetensors")
        ...     trained = interop.Experts(np.ones((1, 2, 4)), np.full((1, 2, 2), 3.0))
        ...     interop.export_experts(trained, folder, 0)["layers.0.mlp.experts.0.w2.weight"]
        array([[3., 3.],
               [3., 3.]], dtype=float16)
    """
    experts = check_experts("experts", experts)
    found, stored = find_target("experts", experts, folder, layer, prefix)
    _check_adapters_survive(experts, stored)

    stacks: dict[str, np.ndarray] = {}
    for projection, (form, fields) in stored.items():
        arrays = _weight_fields(experts, projection, form, fields)
        arrays |= _bias_field(experts, projection, fields)
        for name, stack in arrays.items():
            field = fields[name]
            parts = [stack] if field.stacked else [stack[i, ...] for i in range(len(stack))]
            stacks |= {tensor.name: part for tensor, part in zip(field.tensors, parts, strict=True)}
    # What the loader does not read, such as `input_scale`, is copied. DBRX's stacks become flat.
    return {
        tensor.name: stacks[tensor.name].reshape(tensor.shape)
        if tensor.name in stacks
        else tensor.read()
        for tensor in found.block.experts.values()
    }


def _check_adapters_survive(experts: Experts, stored: StoredForms) -> None:
    adapted = {name == "w_out" for name in adapters_of(experts)}
    for projection, (form, fields) in stored.items():
        if form.kind != "plain" and (projection == "down") in adapted:
            raise ValueError(
                f"experts has adapters, but {fields['weight'].first.name} is {form.kind.upper()}, "
                "whose rounding would erase them; write them with interop.save_adapters, or export "
                "to the model's unquantized checkpoint"
            )


def _matrices(
    experts: Experts, projection: Projection
) -> Iterator[tuple[Matrix, Sequence[Matrix]]]:
    """Each expert's matrix of the projection, and those with which it shares a global scale.

    Serving engines join gate and up, and then keep only one of their global scales.
    """
    *inner, down = weights_of(experts).values()
    width = down.shape[1]
    for parts in zip(*map(matrices, [down] if projection == "down" else inner), strict=True):
        if projection != "down" and len(parts[0].elements) > width:
            parts = parts[0].rows(slice(width)), parts[0].rows(slice(width, None))
        if projection == "gate_up":
            yield concatenate(*parts), parts
        elif projection == "interleaved":
            yield concatenate(*parts).rows(interleaving(width)), parts
        else:
            yield parts[0 if projection == "gate" else -1], parts


def _weight_fields(
    experts: Experts, projection: Projection, form: Form, fields: Fields
) -> dict[str, np.ndarray]:
    """The projection's weight and scales, as stacks of the fields' shapes and dtypes."""
    stacks = {
        name: np.empty(field.shape, field.first.numpy_dtype)
        for name, field in fields.items()
        if name != "bias"
    }
    numbers = None if form.kind == "plain" else encoding.encoding_of(form, fields)
    for expert, (matrix, siblings) in enumerate(_matrices(experts, projection)):
        if numbers is None:
            arrays = {"weight": _rounded(matrix.value(), fields["weight"])}
        else:
            if not encoding.holds_exactly(numbers, matrix):
                matrix = encoding.quantize(numbers, matrix.value(), _amax(siblings, fields, expert))
            arrays = encoding.encode(numbers, matrix)
        for name, array in arrays.items():
            if name == "global_scale":
                name, array = _global_scale_field(array, fields, expert)
            array = np.ascontiguousarray(array.T if form.k_first else array)
            stacks[name][expert] = array.view(stacks[name].dtype).reshape(stacks[name].shape[1:])
    return stacks


def _amax(siblings: Sequence[Matrix], fields: Fields, expert: int) -> float:
    amax = np.max([np.abs(matrix.value()).max() for matrix in siblings])
    if not np.isfinite(amax):
        raise ValueError(
            f"expert {expert} has weights that are not finite, which cannot be quantized like "
            f"{fields['weight'].first.name}; export a state from before the run diverged"
        )
    return float(amax)


def _global_scale_field(scale: np.ndarray, fields: Fields, expert: int) -> tuple[str, np.ndarray]:
    """ModelOpt stores NVFP4's global scale, and compressed-tensors its reciprocal."""
    if "weight_scale_2" in fields:
        return "weight_scale_2", _rounded(scale, fields["weight_scale_2"])
    field = fields["weight_global_scale"]
    stored = field.read(range(expert, expert + 1)).reshape(scale.shape)
    # A reciprocal of a reciprocal can be off in its last bits, so an unchanged one is copied.
    is_unchanged = np.allclose(stored.astype(F32) * scale, 1, rtol=4 * np.finfo(F32).eps, atol=0)
    return "weight_global_scale", stored if is_unchanged else _rounded(1 / scale, field)


def _bias_field(experts: Experts, projection: Projection, fields: Fields) -> dict[str, np.ndarray]:
    """The projection's bias, if the folder has one. No bias is the same as one of zeros."""
    *inner, down = weights_of(experts).values()
    count, width, hidden = down.shape
    name, given = ("b_out", experts.b_out) if projection == "down" else ("b_in", experts.b_in)
    outputs = hidden if projection == "down" else sum(weight.shape[2] for weight in inner)
    bias = np.zeros((count, outputs), F32)
    if given is not None:
        halves = given if isinstance(given, tuple) else (given,)
        for half in halves:
            shape = (count, outputs // len(halves))
            checks.check_shape(f"experts.{name}", half.shape, shape, "for these weights")
        bias = np.concatenate([np.asarray(half, F32) for half in halves], axis=1)

    if projection in ("gate", "up"):
        bias = bias[:, :width] if projection == "gate" else bias[:, -width:]
    elif projection == "interleaved":
        bias = bias[:, interleaving(width)]
    if "bias" in fields:
        return {"bias": _rounded(bias, fields["bias"])}
    if bias.any():
        raise ValueError(
            f"experts has a {name}, but the model has no bias beside "
            f"{fields['weight'].first.name}; to export without it, pass "
            f"dataclasses.replace(experts, {name}=None)"
        )
    return {}


def _rounded(values: np.ndarray, field: Field) -> np.ndarray:
    """`values` in the field's dtype. They are contiguous, since safetensors ignores strides."""
    with np.errstate(over="ignore"):
        rounded = values.astype(field.first.numpy_dtype, order="C")
    if np.any(np.isfinite(values) & ~np.isfinite(rounded)):
        raise ValueError(
            f"experts has values that overflow the {field.first.dtype} of {field.first.name}; "
            "export to a checkpoint in BF16 or F32"
        )
    return rounded
