// The dgrad of a down projection on Hopper, with the activation's backward pass (dact) in its
// epilogue.
#include "gemm/sm90/dact_epilogue.cuh"
#include "gemm/sm90/direct_mainloop.cuh"
#include "gemm/sm90/gathered_stages.cuh"
#include "gemm/sm90/gemm_cta.cuh"
#include "gemm/sm90/promoting_mainloop.cuh"

namespace sgmm {
namespace {

using namespace sm90;

template <bool kBMnMajor>
void launch_bfloat16(const Gemm& gemm, cudaStream_t stream) {
  constexpr auto kB = kBMnMajor ? gmma::Major::MN : gmma::Major::K;
  using Bf16 =
      Instruction<gmma::MMA_64x128x16_F32BF16BF16_SS<gmma::Major::K, kB>, 2, false, kBMnMajor>;
  using Epilogue = dact::DactEpilogue<ThreeSlabs, dact::PlainResults<ThreeSlabs::kRows>>;
  GemmCta<DirectMainloop<Stages<ThreeSlabs, Bf16, Scaling::kNone>>, Epilogue>::launch(gemm, stream);
}

}  // namespace

void launch_hopper_16bit_dact(const Gemm& gemm, cudaStream_t stream) {
  if (gemm.b.layout == Layout::kMnMajor) return launch_bfloat16<true>(gemm, stream);
  launch_bfloat16<false>(gemm, stream);
}

void launch_hopper_fp8_dact(const Gemm& gemm, cudaStream_t stream) {
  // Two consumer warpgroups take one slab each, with 128 columns and four stages. A tile thus has
  // 128 rows, exactly those that share a scale in the columnwise results.
  using TwoSlabs = Shape<2, 1, 128, 4>;
  static_assert(TwoSlabs::kRows == kTile);
  using E4m3 = Instruction<Fp8Wgmma<DType::kE4M3, DType::kE4M3, 128>::Op, 1>;
  using InOrder = PromotingMainloop<Stages<TwoSlabs, E4m3, Scaling::kWholeTile>>;
  using Gathering = PromotingMainloop<GatheredStages<TwoSlabs, E4m3, Scaling::kWholeTile>>;
  using Epilogue = dact::DactEpilogue<TwoSlabs, dact::QuantizedResults>;
  if (!gemm.a.gather.present()) return GemmCta<InOrder, Epilogue>::launch(gemm, stream);
  GemmCta<Gathering, Epilogue>::launch(gemm, stream);
}

}  // namespace sgmm
