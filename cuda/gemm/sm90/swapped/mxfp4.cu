// The swapped GEMM for MXFP4 weights, and its row in the registry.
#include "gemm/sm90/swapped/mxfp4.cuh"

#include "gemm/sm90/swapped/cta.cuh"

namespace sgmm {
namespace sm90 {

void launch_swapped_mxfp4(const SwappedGemm& job, cudaStream_t stream) {
  // With few tokens the time goes into expanding, which takes four warpgroups. With many, each
  // expanded weight should meet as many as the registers of two warpgroups allow.
  using FewTokens = SwappedShape<Mxfp4Weights, 2, 3, 2, 8, 16, 24, 32, 48>;
  using ManyTokens = SwappedShape<Mxfp4Weights, 1, 4, 1, 32, 64, 96, 128, 160>;
  is_decode(job.gemm) ? SwappedCta<FewTokens, true>::launch(job, stream)
                      : SwappedCta<ManyTokens, true>::launch(job, stream);
}

}  // namespace sm90

void launch_hopper_mxfp4(const Gemm& gemm, cudaStream_t stream) {
  using namespace sm90;
  const auto tokens =
      PackedTokens::in(gemm.scratch + kCounterWords, gemm.a.dtype, gemm.a.rows, gemm.a.k);
  const WeightColumns whole = columns_of(gemm);
  SwappedGemm job{gemm, tokens, {whole, whole}};
  auto& [first, second] = job.weights;
  const int half = gemm.b.rows / 2;
  if (gemm.halves == Halves::kBAlongN) {
    // The elements lie in two arrays, but the scales and the biases each in one.
    first.b.rows = second.b.rows = job.gemm.paired_cols = half;
    second.b.data = gemm.second_half;
    second.b.scales.values =
        static_cast<const uint8_t*>(gemm.b.scales.values) + int64_t{half} * gemm.b.scales.cols;
    if (gemm.bias.values) second.bias.values = gemm.bias.at(0, half);
  } else if (gemm.hidden.activation.gated) {
    second.first_row = job.gemm.paired_cols = half;
  }
  launch_packing({gemm.a, gemm.bounds, tokens, gemm.scratch}, stream);
  launch_swapped_mxfp4(job, stream);
}

}  // namespace sgmm
