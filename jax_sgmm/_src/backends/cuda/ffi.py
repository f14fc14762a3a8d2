"""The compiled extension: whether it can serve a call, and how to call it."""

import collections
import contextlib
import functools
import importlib
import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jax_sgmm._src.backends.cuda import costs
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.activations import Activation
from jax_sgmm._src.core.operands import Operand

TARGETS = (
    "jax_sgmm_quantize_v3",
    "jax_sgmm_quantize_packed_v2",
    "jax_sgmm_gemm_v2",
    "jax_sgmm_route_v2",
    "jax_sgmm_balance_v2",
    "jax_sgmm_sort_v2",
    "jax_sgmm_combine_v2",
    "jax_sgmm_hidden_gradient_v2",
    "jax_sgmm_decode_layer_v2",
)
QUANTIZE, QUANTIZE_PACKED, GEMM, ROUTE, BALANCE, SORT, COMBINE, HIDDEN_GRADIENT, DECODE_LAYER = (
    TARGETS
)
LEAST_CAPABILITY, HOPPER = 80, 90

# JAX keys its caches by this, and keeps it apart for each thread.
_assumed_capability = jax.make_user_context(None)

kernels: ModuleType | None = None
_import_error = None
try:
    kernels = importlib.import_module("jax_sgmm._kernels")
except ImportError as error:
    _import_error = error
else:
    for _name, _handler in kernels.handlers().items():
        jax.ffi.register_ffi_target(_name, _handler, platform="CUDA")


def extension() -> ModuleType:
    """The compiled module, for a caller that `obstacle` has let through."""
    assert kernels is not None
    return kernels


def capability_of(device: jax.Device) -> int:
    """The compute capability of a GPU as one number: 90 for 9.0."""
    major, minor = device.compute_capability.split(".")
    return 10 * int(major) + int(minor)


def _local_gpus() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # lowering for a GPU elsewhere, as jax.export may
        return []


def using_capability(capability: int) -> contextlib.AbstractContextManager[Any]:
    """A scope in which this thread takes the GEMMs of another GPU, to test them.

    Any later GPU runs those of 80 and 89. Those of 100 need a build with `SGMM_BLACKWELL`.
    """
    return _assumed_capability(capability)


def capability_attributes() -> dict[str, object]:
    """The attribute that tells the GEMM's handler of an enclosing `using_capability`."""
    assumed = _assumed_capability.value
    return {"capability": np.int32(assumed)} if assumed else {}


def target_capability() -> int | None:
    """The compute capability of this process's GPUs, or None with none present or unlike ones.

    Ahead of time, a mesh of a topology's devices may name Hopper instead.
    """
    if _assumed_capability.value:
        return int(_assumed_capability.value)
    capabilities = set(map(capability_of, _local_gpus()))
    device = jax.sharding.get_abstract_mesh().abstract_device
    if not capabilities and device and re.search(r"\bG?H[128]00\b", device.device_kind):
        return HOPPER
    return capabilities.pop() if len(capabilities) == 1 else None


def has_blackwell_gemms(capability: int | None) -> bool:
    """Whether a call for this GPU may be planned with CUTLASS's kernels, which are optional."""
    if kernels is None or capability is None or not is_blackwell(capability):
        return False
    return bool(_assumed_capability.value or kernels.has_blackwell_code_for(capability))


def is_blackwell(capability: int) -> bool:
    """Whether it is 10.x, which alone has the tensor cores of those kernels."""
    return capability // 10 == 10


def obstacle(dtypes: Iterable[np.dtype] = ()) -> str | None:
    """Why the kernels cannot serve a call on arrays of `dtypes`, or None if they can."""
    if kernels is None:
        return (
            f"the CUDA extension did not load ({_import_error}). Install on Linux without "
            "JAX_SGMM_NO_CUDA; a source folder hides an installed copy, so there use "
            "`pip install -e .`"
        )
    if any(dtype == np.float64 for dtype in dtypes):
        return "the CUDA kernels do not take float64"
    for gpu in _local_gpus():
        if capability_of(gpu) < LEAST_CAPABILITY:
            return f"{gpu.device_kind} has compute capability {gpu.compute_capability}, below 8.0"
        if kernels.driver_version() // 1000 < kernels.runtime_version // 1000:
            return f"the NVIDIA driver is too old for CUDA {kernels.runtime_version // 1000}"
        if not _has_code_for(gpu):
            return (
                f"this build has no code that loads on {gpu.device_kind}, of compute capability "
                f"{gpu.compute_capability}. Install jax_sgmm again on this machine, or elsewhere "
                f"with CUDAARCHS={capability_of(gpu)} in the environment"
            )
    return None


@functools.cache
def _has_code_for(gpu: jax.Device) -> bool:
    return bool(extension().has_code_for(gpu.local_hardware_id))


def launch_counts() -> collections.Counter[str]:
    """The calls that each kernel has served. Replays of a CUDA graph are not counted."""
    return collections.Counter(kernels.launch_counts() if kernels else {})


def call(
    target: str,
    operands: Mapping[str, jax.Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct],
    attributes: Mapping[str, object] | None = None,
    in_place: Mapping[str, str] | None = None,
) -> dict[str, jax.Array]:
    """Call a handler, which finds its buffers by name. Operands of None are left out.

    `in_place` names the result that overwrites an operand.
    """
    given = {name: array for name, array in operands.items() if array is not None}
    aliases = {list(given).index(a): list(results).index(b) for a, b in (in_place or {}).items()}
    handler = jax.ffi.ffi_call(target, list(results.values()), input_output_aliases=aliases)
    options = {"buffers": " ".join([*given, *results]), **(attributes or {})}
    metadata = {}
    if meshes.mesh_of(given).size > 1:
        memory = costs.memory_nanoseconds([*given.values(), *results.values()])
        arithmetic = costs.gemm_nanoseconds(given, options) if target == GEMM else 0
        metadata["latency_metadata"] = max(memory, arithmetic)
    with set_xla_metadata(**metadata):
        arrays = handler(*given.values(), **options)
    return dict(zip(results, arrays, strict=True))


def pad_axis(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Add zero bits to the end of an axis, up to `size`."""
    if array.shape[axis] == size:
        return array
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis], 0)
    # E8M0 has no zero, and a cast would give NaN.
    return jax.lax.pad(array, jnp.asarray(np.zeros((), array.dtype)), widths)


def operand_buffers(name: str, operand: Operand) -> dict[str, jax.Array | None]:
    """The buffers of a GEMM's operand."""
    return {
        name: operand.data,
        f"{name}_scale": operand.scale,
        f"{name}_group_scale": operand.group_scale,
    }


def operand_attributes(name: str, operand: Operand, planes: int = 1) -> dict[str, object]:
    """The attributes that go with `operand_buffers`."""
    rows, k = operand.block or (0, 0)
    return {
        f"{name}_layout": operand.layout.name,
        f"{name}_block_rows": np.int32(rows),
        f"{name}_block_k": np.int32(k or 0),
        **({f"{name}_planes": np.int32(planes)} if planes > 1 else {}),
    }


def activation_attributes(activation: Activation | None) -> dict[str, object]:
    """The attributes that tell a handler an activation."""
    row = activation or Activation("none")
    return {
        "family": row.family,
        "gated": row.gated,
        "linear": np.float32(row.linear),
        "cubic": np.float32(row.linear * row.cubic),  # the kernels take the coefficient of x^3
        "limit": np.float32(row.limit),
        "offset": np.float32(row.offset),
    }
