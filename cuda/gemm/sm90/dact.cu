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
  using Bf16 = Bf16Instruction<false, kBMnMajor>;
  using Epilogue = dact::DactEpilogue<ThreeSlabs, dact::PlainResults<ThreeSlabs::kRows>>;
  using InOrder = DirectMainloop<Stages<ThreeSlabs, Bf16, Scaling::kNone>>;
  if (!gemm.a.gather.present()) return GemmCta<InOrder, Epilogue>::launch(gemm, stream);
  // Gathering takes registers, which four warpgroups could not spare.
  using dact::TwoSlabs;
  GemmCta<DirectMainloop<GatheredStages<TwoSlabs, Bf16, Scaling::kNone>>,
          dact::DactEpilogue<TwoSlabs, dact::PlainResults<TwoSlabs::kRows, 2>>>::launch(gemm,
                                                                                        stream);
}

}  // namespace

void launch_hopper_16bit_dact(const Gemm& gemm, cudaStream_t stream) {
  if (gemm.b.layout == Layout::kMnMajor) return launch_bfloat16<true>(gemm, stream);
  launch_bfloat16<false>(gemm, stream);
}

void launch_hopper_fp8_dact(const Gemm& gemm, cudaStream_t stream) {
  using dact::TwoSlabs;
  using InOrder = PromotingMainloop<Stages<TwoSlabs, E4m3Instruction, Scaling::kWholeTile>>;
  using Gathering =
      PromotingMainloop<GatheredStages<TwoSlabs, E4m3Instruction, Scaling::kWholeTile>>;
  using Epilogue = dact::QuantizingEpilogue;
  if (!gemm.a.gather.present()) return GemmCta<InOrder, Epilogue>::launch(gemm, stream);
  GemmCta<Gathering, Epilogue>::launch(gemm, stream);
}

}  // namespace sgmm
