// dgrad through blockwise FP8 weights as they are stored, with blockwise FP8 gradients.
#include "gemm/sm90/dact_epilogue.cuh"
#include "gemm/sm90/gemm_cta.cuh"
#include "gemm/sm90/promoting_mainloop.cuh"
#include "gemm/sm90/transposing_stages.cuh"

namespace sgmm {

void launch_hopper_fp8_transposed(const Gemm& gemm, cudaStream_t stream) {
  using namespace sm90;
  if (gemm.dact) {
    return GemmCta<PromotingMainloop<TransposingStages<dact::TwoSlabs, E4m3Instruction>>,
                   dact::QuantizingEpilogue>::launch(gemm, stream);
  }
  GemmCta<PromotingMainloop<TransposingStages<FourSlabs, E4m3Instruction>>>::launch(gemm, stream);
}

}  // namespace sgmm
