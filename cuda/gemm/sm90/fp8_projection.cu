// The blockwise FP8 GEMMs of a layer on Hopper: with gathered tokens, a fused activation, or both.
#include "gemm/sm90/activation_epilogue.cuh"
#include "gemm/sm90/gathered_stages.cuh"
#include "gemm/sm90/gemm_cta.cuh"
#include "gemm/sm90/promoting_mainloop.cuh"

namespace sgmm {

void launch_hopper_fp8_projection(const Gemm& gemm, cudaStream_t stream) {
  using namespace sm90;
  using InOrder = PromotingMainloop<Stages<ThreeSlabs, E4m3Instruction, Scaling::kWholeTile>>;
  using Gathering =
      PromotingMainloop<GatheredStages<ThreeSlabs, E4m3Instruction, Scaling::kWholeTile>>;
  using Quantizing = ActivationEpilogue<ThreeSlabs>;
  if (!gemm.a.gather.present()) return GemmCta<InOrder, Quantizing>::launch(gemm, stream);
  if (gemm.hidden.present()) return GemmCta<Gathering, Quantizing>::launch(gemm, stream);
  GemmCta<Gathering>::launch(gemm, stream);
}

}  // namespace sgmm
