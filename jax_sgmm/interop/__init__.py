"""The calls and storage formats of PyTorch, Transformer Engine and public checkpoints."""

from jax_sgmm.interop.checkpoints import from_fp8_blocks, from_int4, from_mxfp4, from_nvfp4
from jax_sgmm.interop.experts import Experts
from jax_sgmm.interop.loading.load import load_experts
from jax_sgmm.interop.packed import quantize_packed
from jax_sgmm.interop.pytorch import scaled_grouped_mm
from jax_sgmm.interop.scaling import ScalingType, SwizzleType
from jax_sgmm.interop.swizzle import swizzle_scales, unswizzle_scales

__all__ = [
    "Experts",
    "ScalingType",
    "SwizzleType",
    "from_fp8_blocks",
    "from_int4",
    "from_mxfp4",
    "from_nvfp4",
    "load_experts",
    "quantize_packed",
    "scaled_grouped_mm",
    "swizzle_scales",
    "unswizzle_scales",
]
