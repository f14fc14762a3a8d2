// The mma.sync GEMM that upcasts quantized operands to bfloat16. It multiplies bfloat16 by any
// quantized weights, or FP8 by FP8 if both have blocks of the same length.
#include "gemm/sm80/kernel.cuh"
#include "gemm/sm80/upcast_mainloop.cuh"
#include "gemm/stored_formats.h"

namespace sgmm {

using enum DType;

bool mma_upcasts(const Operand& a, const Operand& b) {
  const auto block_of = [](const Operand& operand) {
    int block = 0;
    with_stored_format(operand, [&]<DType, DType, int kBlockK>() { block = kBlockK; });
    return block;
  };
  const bool are_alike = is_fp8(a.dtype) && is_fp8(b.dtype) && block_of(a) == block_of(b);
  return block_of(b) && (a.dtype == kBF16 || are_alike);
}

void launch_mma_upcast(const Gemm& gemm, cudaStream_t stream) {
  using namespace sm80;
  with_stored_format(gemm.b, [&]<DType kElement, DType kScale, int kBlockK>() {
    constexpr DType kLoaded = is_fp8(kElement) ? kE4M3 : kElement;
    if constexpr (is_fp8(kElement)) {
      using Mainloop = UpcastMainloop<UpcastALoader<kScale, kBlockK>, kLoaded, kScale, kBlockK>;
      if (is_fp8(gemm.a.dtype)) return launch_mma<Mainloop>(gemm, stream);
    }
    launch_mma<UpcastMainloop<PlainALoader, kLoaded, kScale, kBlockK>>(gemm, stream);
  });
}

}  // namespace sgmm
