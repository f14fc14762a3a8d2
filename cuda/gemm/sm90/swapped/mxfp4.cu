// The swapped GEMM for MXFP4 weights, and its row in the registry.
#include "gemm/sm90/swapped/mxfp4.cuh"

#include "gemm/sm90/swapped/cta.cuh"

namespace sgmm {
namespace sm90 {

void launch_swapped_mxfp4(const SwappedGemm& job, cudaStream_t stream) {
  const Gemm& gemm = job.gemm;
  // If tiles of two panels would leave half of the SMs idle, each gets one.
  const int64_t panels = int64_t{std::min(gemm.bounds.groups, gemm.a.rows)} *
                         ceil_div(gemm.b.rows, kPanelCols);
  if (!gemm.paired_cols && is_decode(gemm) &&
      panels <= device_attribute(cudaDevAttrMultiProcessorCount)) {
    return SwappedCta<SwappedShape<Mxfp4Weights, 32, 1, 12>, true>::launch(job, stream);
  }
  SwappedCta<SwappedShape<Mxfp4Weights, 80, 2, 5>, true>::launch(job, stream);
}

}  // namespace sm90

void launch_hopper_mxfp4(const Gemm& gemm, cudaStream_t stream) {
  using namespace sm90;
  const auto tokens = PackedTokens::in(gemm.scratch + kCounterWords, gemm.a.dtype, gemm.a.rows, gemm.a.k);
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
