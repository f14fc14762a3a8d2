// The swapped GEMM for 4-bit weights and bfloat16 tokens, in decode. Each weight times its scale
// becomes bfloat16, and the tensor cores add up all of K. That is exact for MXFP4, and rounds INT4.
#include "gemm/sm90/swapped/cta.cuh"
#include "gemm/sm90/upcast_weights.cuh"

namespace sgmm::sm90 {
namespace {

using enum DType;

template <DType kElement_, DType kScale_>
struct UpcastWeights {
  static constexpr DType kTokens = kBF16, kElement = kElement_, kScale = kScale_;
  static constexpr int kBlockRows = 1;

  template <int kCount>
  __device__ static void multiply(float (&acc)[kCount], const auto& at, const SwappedParams& params,
                                  const Tile& tile) {
    // Lane 4g + c has weights 32c to 32c + 31 of a step, which share a scale.
    constexpr int kScaleBytes = bytes_of(kScale, 1);
    const int own_scale = at.lane % 4 * params.scale_bytes / (4 * kScaleBytes) * kScaleBytes;
    const int offsets[] = {at.scales_offset(params, tile, at.row(0)) + own_scale,
                           at.scales_offset(params, tile, at.row(1)) + own_scale};
    at.for_each_chunk(params, [&](int, int steps) {
      at.for_each_step(steps, [&](Step step) {
        uint4 codes[2];
        uint32_t scales[2], rows[2][16];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          codes[half] = at.read_weights(at.state.step.stage, half, 4 * step.in_stage + at.lane % 4);
          scales[half] = *reinterpret_cast<const Unsigned<bits_of(kScale)>*>(
              at.weight_scales(offsets[half]) + step.in_chunk * params.scale_bytes);
        }
        upcast(rows, codes, scales);
        at.template start<typename FromRegisters<kTokens, 2 * kCount>::Op>(acc, true, rows, step);
        at.wait(acc, rows);
      });
    });
    at.sort_rows(acc);
  }

  // Upcasts a lane's 32 weights of both its rows. Pair 4w + i gets codes i and i + 4 of word w.
  __device__ static void upcast(uint32_t (&rows)[2][16], const uint4 (&codes)[2],
                                const uint32_t (&scales)[2]) {
    const auto multiply_rows = [&](auto factor_of_scale) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t factor = factor_of_scale(scales[half]);
#pragma unroll
        for (uint32_t& pair : rows[half]) pair = multiply_pairs(pair, factor);
      }
    };
    unpack(rows[0], codes[0]);
    unpack(rows[1], codes[1]);
    if constexpr (kElement == kS4) {
      multiply_rows([](uint32_t scale) { return __byte_perm(scale, 0, 0x1010); });
    } else if (__all_sync(kWholeWarp, max(scales[0], scales[1]) <= kLargestFolding)) {
      // One multiplication both scales the weights and makes up the 2^126 that unpacking left out.
      multiply_rows([](uint32_t scale) { return power_pair(scale + kSpreadBinades); });
    } else {
      multiply_rows([](uint32_t) { return power_pair(127 + kSpreadBinades); });
      multiply_rows([](uint32_t scale) { return upcast_scale<kScale>(scale); });
    }
  }

  __device__ static void unpack(uint32_t (&pairs)[16], uint4 codes) {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      unpack_word<kElement>(words[w], reinterpret_cast<uint32_t (&)[4]>(pairs[4 * w]));
    }
  }
};

// Two panels at once, three stages of two steps, and wgmmas for 8 to 48 tokens.
template <DType kElement, DType kScale>
using Cta = SwappedCta<SwappedShape<UpcastWeights<kElement, kScale>, 2, 3, 2, 8, 16, 24, 32, 48>>;

}  // namespace

void launch_swapped_upcast(const SwappedGemm& job, cudaStream_t stream) {
  (job.gemm.b.dtype == kS4 ? Cta<kS4, kBF16>::launch : Cta<kE2M1, kE8M0>::launch)(job, stream);
}

}  // namespace sgmm::sm90
