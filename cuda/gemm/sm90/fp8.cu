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
  if (!gemm.b.scales.present()) {
    using Unscaled = Stages<ThreeSlabs, Fp8, Scaling::kNone>;
    if (gemm.fast_accum) return GemmCta<DirectMainloop<Unscaled>>::launch(gemm, stream);
    return GemmCta<PromotingMainloop<Unscaled>>::launch(gemm, stream);
  }
  if (gemm.b.scales.block_rows == 1) {
    return GemmCta<PromotingMainloop<Stages<FourSlabs, Fp8, Scaling::kColumn>>>::launch(gemm,
                                                                                        stream);
  }
  GemmCta<PromotingMainloop<Stages<ThreeSlabs, Fp8, Scaling::kWholeTile>>>::launch(gemm, stream);
}

}  // namespace

void launch_hopper_fp8(const Gemm& gemm, cudaStream_t stream) {
  with_fp8_format(gemm.a.dtype, [&](auto a) {
    with_fp8_format(gemm.b.dtype, [&](auto b) {
      launch_pair<typename Fp8Wgmma<decltype(a)::value, b.value, 128>::Op>(gemm, stream);
    });
  });
}

}  // namespace sgmm
