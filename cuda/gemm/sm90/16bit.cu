// The Hopper GEMM for bfloat16 or float16 operands, K-major or MN-major.
#include "gemm/sm90/direct_mainloop.cuh"
#include "gemm/sm90/gemm_cta.cuh"

namespace sgmm {
namespace {

using namespace sm90;

template <bool kAMnMajor, bool kBMnMajor>
void launch_oriented(const Gemm& gemm, cudaStream_t stream) {
  using Bf16 = Bf16Instruction<kAMnMajor, kBMnMajor>;
  using F16 =
      Instruction<gmma::MMA_64x128x16_F32F16F16_SS<major_of(kAMnMajor), major_of(kBMnMajor)>, 2,
                  kAMnMajor, kBMnMajor>;
  with_format<DType::kBF16, DType::kF16>(gemm.a.dtype, [&](auto type) {
    using Wgmma = std::conditional_t<type.value == DType::kBF16, Bf16, F16>;
    using Mainloop = DirectMainloop<Stages<ThreeSlabs, Wgmma, Scaling::kNone>>;
    GemmCta<Mainloop>::launch(gemm, stream);
  });
}

}  // namespace

void launch_hopper_16bit(const Gemm& gemm, cudaStream_t stream) {
  if (gemm.a.layout == Layout::kMnMajor) return launch_oriented<true, true>(gemm, stream);
  if (gemm.b.layout == Layout::kMnMajor) return launch_oriented<false, true>(gemm, stream);
  launch_oriented<false, false>(gemm, stream);
}

}  // namespace sgmm
