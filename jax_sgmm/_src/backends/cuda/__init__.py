"""The backend that calls the CUDA kernels."""

from jax_sgmm._src.backends.cuda.decode_layer import decode_layer
from jax_sgmm._src.backends.cuda.ffi import (
    TARGETS,
    capability_of,
    launch_counts,
    obstacle,
    using_capability,
)
from jax_sgmm._src.backends.cuda.gemm import k_grouped_gemm, m_grouped_gemm
from jax_sgmm._src.backends.cuda.hidden import hidden_gradient
from jax_sgmm._src.backends.cuda.packed import quantize_packed
from jax_sgmm._src.backends.cuda.plan import Request, plan_gemm, using_kernel
from jax_sgmm._src.backends.cuda.projection import dgrad_through_hidden, project, wgrad_of_halves
from jax_sgmm._src.backends.cuda.quantizer import quantize
from jax_sgmm._src.backends.cuda.routing import combine, dispatch, sort_by_expert

__all__ = [
    "TARGETS",
    "Request",
    "capability_of",
    "combine",
    "decode_layer",
    "dgrad_through_hidden",
    "dispatch",
    "hidden_gradient",
    "k_grouped_gemm",
    "launch_counts",
    "m_grouped_gemm",
    "obstacle",
    "plan_gemm",
    "project",
    "quantize",
    "quantize_packed",
    "sort_by_expert",
    "using_capability",
    "using_kernel",
    "wgrad_of_halves",
]
