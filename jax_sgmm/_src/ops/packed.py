"""The primitive that quantizes packed members. Every device of a mesh does all of the work."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core.formats import E8M0
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.specs import PackedInputs, PackedSpec, QuantizeResult
from jax_sgmm._src.transforms import primitive
from jax_sgmm._src.transforms.operation import Labels, Operation, Result, Split

_BLOCK = 32

_quantize_packed_p = primitive.define("jax_sgmm_quantize_packed")


def quantize_packed(inputs: PackedInputs, spec: PackedSpec) -> QuantizeResult:
    """`Backend.quantize_packed` under any transformation but differentiation."""
    return primitive.apply(_quantize_packed_p, QuantizePacked(spec), inputs)


@dataclasses.dataclass(frozen=True)
class QuantizePacked(Operation[PackedInputs]):
    """One pass over flat members, in which no dimension may be split."""

    spec: PackedSpec

    @property
    def scope(self) -> str:
        return "quantize_packed"

    def labels(self, inputs: PackedInputs) -> Labels:
        return {"x": "_", "dy": "_", "members": "_ _"}

    def results(self, inputs: PackedInputs) -> QuantizeResult:
        data: Any = Result(inputs.x.shape, self.spec.element, "_")
        scale: Any = Result((inputs.x.size // _BLOCK,), E8M0, "_")
        parts = Parts(data, scale, None)
        return QuantizeResult(
            parts if self.spec.rowwise else None, parts if self.spec.columnwise else None
        )

    def run(self, backend: Backend, split: Split, inputs: PackedInputs) -> QuantizeResult:
        if inputs.x.size and inputs.members.size:
            return backend.quantize_packed(inputs, self.spec)
        return jax.tree.map(
            lambda result: jnp.zeros(result.shape, jnp.uint8).view(result.dtype),
            self.results(inputs),
        )

    def jvp(self, inputs: PackedInputs, tangents: PackedInputs) -> tuple[Any, Any]:
        raise TypeError(
            "cannot differentiate through quantize_packed, since an FP8 cotangent would "
            "underflow. Apply jax.lax.stop_gradient to its input, or use grouped_dense."
        )
