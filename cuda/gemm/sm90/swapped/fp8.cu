// The swapped GEMM for E4M3 weights with 128x128 scales, in decode. They pass through registers as
// they are, since that gives them the order of the packed tokens.
#include "gemm/sm90/swapped/cta.cuh"

namespace sgmm::sm90 {
namespace {

struct Fp8Weights {
  static constexpr DType kTokens = DType::kE4M3, kElement = DType::kE4M3, kScale = DType::kF32;
  static constexpr int kBlockRows = 128;

  template <int kCount>
  __device__ static void multiply(float (&acc)[kCount], const auto& at, const SwappedParams& params,
                                  const Tile& tile) {
    const int offset = at.scales_offset(params, tile, 0);
    at.for_each_chunk(params, [&](int, int steps) {
      const auto* scales = reinterpret_cast<const float*>(at.weight_scales(offset));
      at.for_each_step(steps, [&](Step step) {
        uint32_t rows[2][8];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint4 codes = at.read_weights(at.state.step.stage, i / 2, at.lane % 4 * 2 + i % 2);
          memcpy(rows[i / 2] + 4 * (i % 2), &codes, sizeof(codes));
        }
        const float scale = scales[step.in_chunk];
        at.template multiply_and_promote<0, 2 * kCount>(acc, rows, step, {scale, scale}, [] {});
      });
    });
  }
};

}  // namespace

void launch_swapped_fp8(const SwappedGemm& job, cudaStream_t stream) {
  SwappedCta<SwappedShape<Fp8Weights, 2, 4, 1, 16, 32, 48>>::launch(job, stream);
}

}  // namespace sgmm::sm90
