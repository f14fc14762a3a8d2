"""The backend that calls the CUDA kernels."""

from jax_sgmm._src.backends.cuda.decode_layer import choose_decode_kernels, decode_layer, streams
from jax_sgmm._src.backends.cuda.ffi import (
    HOPPER,
    TARGETS,
    capability_of,
    has_blackwell_gemms,
    is_blackwell,
    launch_counts,
    obstacle,
    target_capability,
    using_capability,
)
from jax_sgmm._src.backends.cuda.gemm import k_grouped_gemm, m_grouped_gemm, transposed_gemm
from jax_sgmm._src.backends.cuda.hidden import hidden_gradient
from jax_sgmm._src.backends.cuda.kernel_choice import (
    Fusions,
    KernelChoice,
    Request,
    choose_block_scaled,
    choose_fused,
    choose_kernel,
    converts_weights,
    is_decode,
    most_streamed_choices,
    most_thin_columns,
    using_kernel,
)
from jax_sgmm._src.backends.cuda.packed import quantize_packed
from jax_sgmm._src.backends.cuda.projection import (
    choose_fused_projection,
    dgrad_gemm,
    dgrad_with_dact,
    forward_gemm,
    wgrad_gemm,
)
from jax_sgmm._src.backends.cuda.quantizer import quantize
from jax_sgmm._src.backends.cuda.routing import (
    MOST_ROUTED_EXPERTS,
    combine,
    dispatch,
    load_sums,
    route,
    sort_by_expert,
)
from jax_sgmm._src.backends.cuda.slow_calls import (
    ELEMENTS_THAT_OUTLAST_A_LAUNCH,
    INSTALL_FOR_BLACKWELL,
)
