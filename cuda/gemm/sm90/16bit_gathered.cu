// The bfloat16 GEMMs of a layer that take their rows straight from the tokens.
#include "gemm/sm90/direct_mainloop.cuh"
#include "gemm/sm90/gathered_stages.cuh"
#include "gemm/sm90/gathered_wgrad_stages.cuh"
#include "gemm/sm90/gemm_cta.cuh"
#include "gemm/sm90/transposing_epilogue.cuh"

namespace sgmm {
namespace {

using namespace sm90;

template <bool kBMnMajor>
using Projection =
    DirectMainloop<GatheredStages<ThreeSlabs, Bf16Instruction<false, kBMnMajor>, Scaling::kNone>>;

void launch_wgrad(Gemm gemm, cudaStream_t stream) {
  using Wgrad = DirectMainloop<GatheredWgradStages<ThreeSlabs, Bf16Instruction<true, true>>>;
  if (gemm.b.gather.present()) return GemmCta<Wgrad>::launch(gemm, stream);
  std::swap(gemm.a, gemm.b);
  GemmCta<Wgrad, TransposingEpilogue<ThreeSlabs>>::launch(gemm, stream);
}

}  // namespace

void launch_hopper_16bit_gathered(const Gemm& gemm, cudaStream_t stream) {
  if (gemm.grouping == Grouping::kK) return launch_wgrad(gemm, stream);
  if (gemm.b.layout == Layout::kMnMajor) return GemmCta<Projection<true>>::launch(gemm, stream);
  GemmCta<Projection<false>>::launch(gemm, stream);
}

}  // namespace sgmm
