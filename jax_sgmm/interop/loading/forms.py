"""How a projection's tensors store it, and the weight `[G, K, N]` that they make."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_sgmm._src.api.quantization import quantize
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core.arithmetic import ceil_div
from jax_sgmm._src.core.formats import E8M0, F32
from jax_sgmm._src.core.recipes import RecipeName
from jax_sgmm.interop.checkpoints import from_fp8_blocks, from_int4, from_mxfp4, from_nvfp4
from jax_sgmm.interop.loading.names import Field, unused
from jax_sgmm.interop.storage import BYTE

_PLAIN, _FP8, _BYTES = ("BF16", "F16", "F32"), ("F8_E4M3", "F8_E5M2"), ("U8", "I8")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")


class Form(NamedTuple):
    """All that is static about turning a projection's arrays into a weight."""

    kind: Literal["plain", "fp8", "mxfp4", "nvfp4", "int4"]
    block: tuple[int, int | None] | None = None  # of FP8, or None for a scale for each tensor
    k_first: bool = False  # stored `[G, K, N]`, and not as a `torch.nn.Linear`
    interleaved: bool = False  # gate and up alternate along N
    recipe: RecipeName | None = None  # to which a plain weight is quantized


def form_of(fields: dict[str, Field], block: Any, k_first: bool) -> tuple[Form, dict[str, Field]]:
    """The form, and the fields that it reads. `block` is the config's, if it states one."""
    if "weight" not in fields:
        name = next(iter(fields.values())).first.name
        if "qweight" in fields:
            raise _unknown(f"{fields['qweight'].first.name} is in the form of AWQ or GPTQ")
        raise ValueError(f"the files have {name}, but not its weight; add the shard that holds it")
    weight, scale = fields["weight"].first, fields.get("scale")
    if len(fields["weight"].shape) not in (3, 4) or 0 in weight.shape:
        raise _unknown(f"{weight.name} has the shape {list(weight.shape)}")
    outer, used = next((name for name in _GLOBAL_SCALES if name in fields), None), ["scale"]
    if weight.dtype in _PLAIN:
        form, used = Form("plain", k_first=k_first), []
    elif scale is None:
        raise ValueError(
            f"{weight.name} is {weight.dtype}, but its scale is missing; add its shard"
        )
    elif weight.dtype in _FP8:
        form = Form("fp8", _fp8_block(fields["weight"], scale, block, k_first), k_first)
    elif weight.dtype in _BYTES and scale.first.dtype in ("U8", "F8_E8M0") and not outer:
        form = Form("mxfp4")
    elif weight.dtype in _BYTES and scale.first.dtype in ("U8", "F8_E4M3") and outer:
        form, used = Form("nvfp4"), ["scale", outer]
    elif weight.dtype == "I32" and scale.first.dtype in _PLAIN:
        form = Form("int4")
    else:
        raise _unknown(f"{weight.name} is {weight.dtype} with {scale.first.dtype} scales alone")
    used += ["weight", "bias"]
    for name, field in fields.items():
        if name not in used and not (name == "weight_zero_point" and _is_zero(field)):
            raise unused(field.first)
    return form, {name: field for name, field in fields.items() if name in used}


def _unknown(what: str) -> ValueError:
    return ValueError(
        f"{what}, which is no form that load_experts knows; take the model's BF16, FP8, FP4 or "
        "symmetric compressed-tensors INT4 checkpoint"
    )


def _is_zero(field: Field) -> bool:
    """Packed integers have an offset, so their zero bits are no zeros."""
    tensors = field.tensors
    return field.first.dtype != "I32" and not any(t.read().astype(F32).any() for t in tensors)


def _fp8_block(weight: Field, scale: Field, stated: Any, k_first: bool) -> Any:
    (n, k), shape = (field.shape[1:][:: -1 if k_first else 1] for field in (weight, scale))
    if shape in ((), (1,), (1, 1)):
        return None
    if shape in ((n,), (n, 1)):
        return 1, None
    for rows, columns in [stated] if stated else [(128, 128), (1, 32)]:
        if shape == (ceil_div(n, rows), ceil_div(k, columns)):
            return rows, columns
    raise _unknown(f"{scale.first.name} has the shape {list(shape)} for a weight of {[n, k]}")


def convert(form: Form, arrays: dict[str, jax.Array]) -> tuple[Any, Any]:
    """The weight and its bias. With `interleaved`, each is a tuple `(gate, up)`."""
    if form.k_first:
        arrays = {name: a.mT if a.ndim == 3 else a for name, a in arrays.items()}
    if not form.interleaved:
        return _weight(form, arrays), arrays.get("bias")
    n = arrays["weight"].shape[1]
    if form.block is not None and form.block[0] > 1:
        raise ValueError("its blocks span gate and up; take the model's BF16 or MXFP4 checkpoint")
    gate, up = (
        {name: a[:, half::2] if a.shape[1:2] == (n,) else a for name, a in arrays.items()}
        for half in (0, 1)
    )
    biases = (gate["bias"], up["bias"]) if "bias" in arrays else None
    return (_weight(form, gate), _weight(form, up)), biases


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
        outer = arrays.get("weight_scale_2")
        outer = 1 / arrays["weight_global_scale"].astype(F32) if outer is None else outer
        return from_nvfp4(weight.view(BYTE), scale, outer.reshape(count, -1))
    scale = scale.view(E8M0) if scale.dtype == BYTE else scale
    if form.block is None:
        return Quantized(weight, group_scale=scale.astype(F32).reshape(count)).mT
    return from_fp8_blocks(weight, jnp.atleast_3d(scale), block=form.block)  # type: ignore[arg-type]
