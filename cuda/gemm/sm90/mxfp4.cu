// Blockwise FP8 tokens times MXFP4 weights on Hopper's FP8 tensor cores, with any fused activation.
#include "gemm/sm90/activation_epilogue.cuh"
#include "gemm/sm90/gemm_cta.cuh"
#include "gemm/sm90/mxfp4_stages.cuh"
#include "gemm/sm90/promoting_mainloop.cuh"

namespace sgmm {

void launch_hopper_mxfp4(const Gemm& gemm, cudaStream_t stream) {
  using namespace sm90;
  // There are two consumer warpgroups, since the third one expands the weights.
  using Tiles = Shape<2, 1, 128, 4>;
  using E4m3 = Instruction<Fp8Wgmma<DType::kE4M3, DType::kE4M3, 128>::Op, 1>;
  using Mainloop = PromotingMainloop<Mxfp4Stages<Tiles, E4m3>>;
  const Passes* passes = find_passes(gemm, stream);
  if (!gemm.hidden.present()) return GemmCta<Mainloop>::launch(gemm, stream, passes);
  GemmCta<Mainloop, ActivationEpilogue<Tiles, true>>::launch(gemm, stream, passes);
}

}  // namespace sgmm
