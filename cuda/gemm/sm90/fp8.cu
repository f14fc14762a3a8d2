// FP8 times FP8 on Hopper's FP8 tensor cores.
#include "gemm/sm90/direct_mainloop.cuh"
#include "gemm/sm90/gemm_cta.cuh"
#include "gemm/sm90/promoting_mainloop.cuh"

namespace sgmm {
namespace {

using namespace sm90;

template <class Op>
void launch_pair(const Gemm& gemm, cudaStream_t stream) {
  using Fp8 = Instruction<Op, 1>;
  if (!gemm.b.scales.values) {
    if (gemm.fast_accum) return GemmCta<DirectMainloop<ThreeSlabs, Fp8>>::launch(gemm, stream);
    return GemmCta<PromotingMainloop<ThreeSlabs, Fp8, Scaling::kNone>>::launch(gemm, stream);
  }
  if (gemm.b.scales.block_rows == 1) {
    return GemmCta<PromotingMainloop<FourSlabs, Fp8, Scaling::kColumn>>::launch(gemm, stream);
  }
  GemmCta<PromotingMainloop<ThreeSlabs, Fp8, Scaling::kWholeTile>>::launch(gemm, stream);
}

}  // namespace

void launch_hopper_fp8(const Gemm& gemm, cudaStream_t stream) {
  const bool b_is_e4m3 = gemm.b.dtype == DType::kE4M3;
  if (gemm.a.dtype == DType::kE4M3) {
    if (b_is_e4m3) return launch_pair<gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>>(gemm, stream);
    return launch_pair<gmma::MMA_64x128x32_F32E4M3E5M2_SS_TN<>>(gemm, stream);
  }
  if (b_is_e4m3) return launch_pair<gmma::MMA_64x128x32_F32E5M2E4M3_SS_TN<>>(gemm, stream);
  launch_pair<gmma::MMA_64x128x32_F32E5M2E5M2_SS_TN<>>(gemm, stream);
}

}  // namespace sgmm
