// The swapped GEMM for INT4 weights and bfloat16 tokens, in decode. Each weight times its scale is
// rounded to bfloat16, and the tensor cores add up all of K.
#include "gemm/sm90/swapped/cta.cuh"

namespace sgmm::sm90 {
namespace {

struct Int4Weights {
  static constexpr DType kTokens = DType::kBF16, kElement = DType::kS4, kScale = DType::kBF16;
  static constexpr int kBlockRows = 1;

  template <int kCount>
  __device__ static void multiply(float (&acc)[kCount], const auto& at, const SwappedParams& params,
                                  const Tile& tile) {
    // Lane 4g + c has weights 32c to 32c + 31 of a step, which share a scale.
    const int own_scale = at.lane % 4 * params.scale_bytes / 8 * 2;
    const int offsets[] = {at.scales_offset(params, tile, at.row(0)) + own_scale,
                           at.scales_offset(params, tile, at.row(1)) + own_scale};
    at.for_each_chunk(params, [&](int, int steps) {
      at.for_each_step(steps, [&](Step step) {
        uint32_t rows[2][16];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint8_t* scale =
              at.weight_scales(offsets[half]) + step.in_chunk * params.scale_bytes;
          upcast(rows[half], at.read_weights(at.state.step.stage, half, at.lane % 4),
                 *reinterpret_cast<const uint16_t*>(scale));
        }
        at.template start<typename FromRegisters<kTokens, 2 * kCount>::Op>(acc, true, rows, step);
        at.wait(acc, rows);
      });
    });
  }

  // Pair 4w + i gets codes i and i + 4 of word w.
  __device__ static void upcast(uint32_t (&pairs)[16], uint4 codes, uint32_t scale) {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      pairs[i] = multiply_pairs(upcast_int4_halves<kTokens>(words[i / 4] >> 4 * (i % 4)),
                                __byte_perm(scale, 0, 0x1010));
    }
  }
};

}  // namespace

void launch_swapped_int4(const SwappedGemm& job, cudaStream_t stream) {
  SwappedCta<SwappedShape<Int4Weights, 2, 5, 1, 16, 32, 48>>::launch(job, stream);
}

}  // namespace sgmm::sm90
