"""How a projection's tensors store it, and the weight `[G, K, N]` that they make."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_sgmm._src.api.quantization import quantize
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.formats import E8M0, F32, Block
from jax_sgmm._src.core.recipes import RecipeName
from jax_sgmm.interop.checkpoints import from_fp8_blocks, from_int4, from_mxfp4, from_nvfp4
from jax_sgmm.interop.loading.names import Field, Fields, unused
from jax_sgmm.interop.loading.quantization import Quantization
from jax_sgmm.interop.storage import BYTE

_PLAIN, _FP8, _BYTES = ("BF16", "F16", "F32"), ("F8_E4M3", "F8_E5M2"), ("U8", "I8")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")


class Form(NamedTuple):
    """All that is static about turning a projection's arrays into a weight."""

    kind: Literal["plain", "fp8", "mxfp4", "nvfp4", "int4"]
    block: Block | None = None  # of FP8, or None for a scale for each tensor
    k_first: bool = False  # stored `[G, K, N]`, and not as a `torch.nn.Linear`
    interleaved: bool = False  # gate and up alternate along N
    recipe: RecipeName | None = None  # to which a plain weight is quantized


class Loaded(NamedTuple):
    """A projection's weight and any bias. An interleaved one has two of each: gate and up."""

    weights: tuple[jax.Array | Quantized, ...]
    biases: tuple[jax.Array, ...]


def form_of(fields: Fields, stated: Quantization, k_first: bool) -> tuple[Form, Fields]:
    """The form, and the fields that it reads."""
    if "weight" not in fields:
        name = next(iter(fields.values())).first.name
        if "qweight" in fields:
            raise _unknown(f"{fields['qweight'].first.name} is in the form of AWQ or GPTQ")
        raise ValueError(f"the files have {name}, but not its weight; add the shard that holds it")
    weight, scale = fields["weight"].first, fields.get("scale")
    if len(fields["weight"].shape) not in (3, 4) or 0 in weight.shape:
        raise _unknown(f"{weight.name} has the shape {list(weight.shape)}")
    global_scale = next((name for name in _GLOBAL_SCALES if name in fields), None)
    used = ["scale"]
    if weight.dtype in _PLAIN:
        form, used = Form("plain", k_first=k_first), []
    elif scale is None:
        raise ValueError(
            f"{weight.name} is {weight.dtype}, but its scale is missing; add its shard"
        )
    elif weight.dtype in _FP8:
        form = Form("fp8", _fp8_block(fields["weight"], scale, stated, k_first), k_first)
    elif weight.dtype in _BYTES and scale.first.dtype in ("U8", "F8_E8M0") and not global_scale:
        form = Form("mxfp4")
    elif weight.dtype in _BYTES and scale.first.dtype in ("U8", "F8_E4M3") and global_scale:
        form, used = Form("nvfp4"), ["scale", global_scale]
    elif weight.dtype == "I32" and scale.first.dtype in _PLAIN:
        form = Form("int4")
    else:
        raise _unknown(f"{weight.name} is {weight.dtype} with {scale.first.dtype} scales alone")
    used += ["weight", "bias"]
    for name, field in fields.items():
        if name not in used and not (name == "weight_zero_point" and _is_zero(field)):
            raise unused(field.first.name)
    if form.kind == "int4" and stated.asymmetric:
        raise _unknown(f"{weight.name} is INT4 with symmetric=false in config.json")
    return form, {name: field for name, field in fields.items() if name in used}


def _unknown(what: str) -> ValueError:
    return ValueError(
        f"{what}, which is no form that load_experts knows; take the model's BF16, FP8, FP4 or "
        "symmetric compressed-tensors INT4 checkpoint"
    )


def _is_zero(field: Field) -> bool:
    """Whether all zero points are 0. Packed ones are stored plus 8, so zero bits are not."""
    tensors = field.tensors
    return field.first.dtype != "I32" and not any(t.read().astype(F32).any() for t in tensors)


def _fp8_block(weight: Field, scale: Field, stated: Quantization, k_first: bool) -> Block | None:
    """The extent along N and K that one scale covers, or None if it covers a whole expert."""
    order = -1 if k_first else 1
    if len(weight.shape) != 3:
        raise _unknown(f"{weight.first.name} has the shape {list(weight.first.shape)}")
    (n, k), shape = weight.shape[1:][::order], scale.shape[1:][::order]
    if shape in ((), (1,), (1, 1)):
        return None
    if shape in ((n,), (n, 1)):
        return 1, None
    fitting = {
        (rows, columns)
        for rows, columns in stated.fp8_blocks
        if shape == (ceil_div(n, rows), ceil_div(k, columns))
    }
    if len(fitting) != 1:
        raise _unknown(
            f"{scale.first.name} has the shape {list(shape)} for a weight of {[n, k]} and blocks "
            f"of {' or '.join(map(str, stated.fp8_blocks))}"
        )
    return fitting.pop()


def convert(form: Form, arrays: dict[str, jax.Array]) -> Loaded:
    """The projection that these arrays, by the names of their fields, store."""
    if form.k_first:
        arrays = {name: array.mT if array.ndim == 3 else array for name, array in arrays.items()}
    parts = _deinterleave(form, arrays) if form.interleaved else [arrays]
    weights = tuple(_weight(form, part) for part in parts)
    return Loaded(weights, tuple(part["bias"] for part in parts if "bias" in part))


def _deinterleave(form: Form, arrays: dict[str, jax.Array]) -> list[dict[str, jax.Array]]:
    """The gate's arrays and up's. Both get the whole of one that has no entry for each output."""
    if form.block is not None and form.block[0] > 1:
        raise ValueError("its blocks span gate and up; take the model's BF16 or MXFP4 checkpoint")
    n = arrays["weight"].shape[1]
    return [
        {name: a[:, half::2] if a.shape[1:2] == (n,) else a for name, a in arrays.items()}
        for half in (0, 1)
    ]


def _weight(form: Form, arrays: dict[str, jax.Array]) -> jax.Array | Quantized:
    weight, scale = arrays["weight"], arrays.get("scale")
    count, n = weight.shape[:2]
    if scale is None:
        return (quantize(weight, form.recipe) if form.recipe else weight).mT
    if form.kind == "int4":
        return from_int4(weight, scale)
    if form.kind == "mxfp4":
        return from_mxfp4(weight.view(BYTE).reshape(count, n, -1, 16), scale)
    if form.kind == "nvfp4":
        global_scale = arrays.get("weight_scale_2")
        if global_scale is None:  # compressed-tensors stores the reciprocal
            global_scale = 1 / arrays["weight_global_scale"].astype(F32)
        return from_nvfp4(weight.view(BYTE), scale, global_scale.reshape(count, -1))
    scale = scale.view(E8M0) if scale.dtype == BYTE else scale
    if form.block is None:
        return Quantized(weight, group_scale=scale.astype(F32).reshape(count)).mT
    return from_fp8_blocks(weight, jnp.atleast_3d(scale), block=form.block)  # type: ignore[arg-type]
