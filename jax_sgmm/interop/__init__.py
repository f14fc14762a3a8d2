"""The calls and storage formats of PyTorch, Transformer Engine and public checkpoints."""

from jax_sgmm.interop.adapters.load import load_adapters
from jax_sgmm.interop.adapters.save import save_adapters
from jax_sgmm.interop.checkpoints import from_fp8_blocks, from_int4, from_mxfp4, from_nvfp4
from jax_sgmm.interop.experts import Experts
from jax_sgmm.interop.exporting.export import export_experts
from jax_sgmm.interop.loading.load import load_experts
from jax_sgmm.interop.packed import quantize_packed
from jax_sgmm.interop.pytorch import scaled_grouped_mm
from jax_sgmm.interop.scaling import ScalingType, SwizzleType
from jax_sgmm.interop.swizzle import swizzle_scales, unswizzle_scales

__all__ = [
    "Experts",
    "ScalingType",
    "SwizzleType",
    "export_experts",
    "from_fp8_blocks",
    "from_int4",
    "from_mxfp4",
    "from_nvfp4",
    "load_adapters",
    "load_experts",
    "quantize_packed",
    "save_adapters",
    "scaled_grouped_mm",
    "swizzle_scales",
    "unswizzle_scales",
]
