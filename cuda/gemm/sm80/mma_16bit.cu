// The mma.sync GEMM for bfloat16 or float16 operands, K-major or MN-major.
#include "gemm/sm80/kernel.cuh"
#include "gemm/sm80/mainloop.cuh"

namespace sgmm {
namespace {

using namespace sm80;

template <bool kAMnMajor, bool kBMnMajor>
void launch_oriented(const Gemm& gemm, cudaStream_t stream) {
  with_format<DType::kBF16, DType::kF16>(gemm.a.dtype, [&](auto type) {
    launch_mma<PlainMainloop<type.value, kAMnMajor, kBMnMajor>>(gemm, stream);
  });
}

}  // namespace

void launch_mma_16bit(const Gemm& gemm, cudaStream_t stream) {
  if (gemm.a.layout == Layout::kMnMajor) return launch_oriented<true, true>(gemm, stream);
  if (gemm.b.layout == Layout::kMnMajor) return launch_oriented<false, true>(gemm, stream);
  launch_oriented<false, false>(gemm, stream);
}

}  // namespace sgmm
