"""The primitive that quantizes packed members. Every device of a mesh does all of the work."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends.protocol import Backend
from jax_sgmm._src.core.formats import E8M0
from jax_sgmm._src.core.operands import Parts
from jax_sgmm._src.core.specs import PackedSpec
from jax_sgmm._src.transforms import primitive
from jax_sgmm._src.transforms.operation import Operation, Result, Split

_BLOCK = 32

_quantize_packed_p = primitive.define("jax_sgmm_quantize_packed")


def quantize_packed(
    x: jax.Array, dy: jax.Array | None, members: jax.Array, spec: PackedSpec
) -> tuple[Parts | None, Parts | None]:
    """`Backend.quantize_packed` under any transformation but differentiation."""
    return primitive.apply(_quantize_packed_p, QuantizePacked(spec), (x, dy, members))


@dataclasses.dataclass(frozen=True)
class QuantizePacked(Operation):
    """Arguments `(x, dy, members)`."""

    spec: PackedSpec

    def labels(self, x: Any, dy: Any, members: Any) -> list[str]:
        return ["_", "_ _"] if dy is None else ["_", "_", "_ _"]

    def results(self, x: Any, dy: Any, members: Any) -> Any:
        data: Any = Result(x.shape, self.spec.element, "_")
        scale: Any = Result((x.size // _BLOCK,), E8M0, "_")
        parts = Parts(data, scale, None)
        return parts if self.spec.rowwise else None, parts if self.spec.columnwise else None

    def run(self, backend: Backend, split: Split, x: Any, dy: Any, members: Any) -> Any:
        if x.size and members.size:
            return backend.quantize_packed(x, dy, members, self.spec)
        return jax.tree.map(
            lambda result: jnp.zeros(result.shape, jnp.uint8).view(result.dtype),
            self.results(x, dy, members),
        )

    def jvp(self, args: Any, tangents: Any) -> tuple[Any, Any]:
        raise TypeError(
            "cannot differentiate through quantize_packed, since an FP8 cotangent would "
            "underflow. Apply jax.lax.stop_gradient to its input, or use grouped_dense."
        )
