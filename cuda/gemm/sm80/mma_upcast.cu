// Quantized operands on the bfloat16 tensor cores: bfloat16 times any weights, or FP8 times FP8
// with scales of one kind.
#include "gemm/sm80/frame.cuh"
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
    constexpr DType kFed = is_fp8(kElement) ? kE4M3 : kElement;
    if constexpr (is_fp8(kElement)) {
      using Mainloop = UpcastMainloop<UpcastRows<kScale, kBlockK>, kFed, kScale, kBlockK>;
      if (is_fp8(gemm.a.dtype)) return launch_mma<Mainloop>(gemm, stream);
    }
    launch_mma<UpcastMainloop<PlainRows, kFed, kScale, kBlockK>>(gemm, stream);
  });
}

}  // namespace sgmm
