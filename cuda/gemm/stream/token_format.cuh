// Tokens as they meet quantized weights: in float16, divided by a power of two for each block. That
// is exact down to 2^-31 of the block's largest element, and below that off by at most 2^-39 of it.
// A thread converts a chunk of eight, and first quantizes it if asked to.
#pragma once

#include "common/scale_formulas.cuh"
#include "common/vectors.cuh"
#include "gemm/stream/stream.h"

namespace sgmm::stream {

constexpr int kBlockK = 128, kChunksOfBlock = kBlockK / 8;

// Rounds to E4M3 as the quantizers do, and returns the scale.
__device__ inline float round_to_e4m3(float (&values)[8], float amax) {
  const Scale scale = power_of_two_scale(amax, DType::kE4M3, DType::kF32);
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 pair = upcast_pair<DType::kE4M3>(
        quantize_pair<DType::kE4M3>({values[i], values[i + 1]}, scale.inverse));
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
  return __uint_as_float(scale.bits);
}

// Converts `chunk`, which holds elements of `dtype`, and returns its block's power of two. It is
// for the whole warp. Against packed weights, elements are paired as 0 and 4, 1 and 5, and so on.
template <bool kPacked, DType... kTypes>
__device__ float convert_chunk(uint4& chunk, DType dtype, int token_block) {
  const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  float values[8], amax = 0.f, amax_of_32;
  with_format<kTypes...>(dtype, [&](auto type) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const int bit = i * bits_of(type.value);
      const float2 pair = upcast_pair<type.value>(words[bit / 32] >> bit % 32);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  });
#pragma unroll
  for (const float value : values) amax = larger(amax, fabsf(value));
#pragma unroll
  for (int lanes = 1; lanes < kChunksOfBlock; lanes *= 2) {
    amax = larger(amax, __shfl_xor_sync(kWholeWarp, amax, lanes));
    if (lanes == 2) amax_of_32 = amax;
  }
  // The largest element goes to between 2^14 and 2^15.
  const uint32_t exponent = min(max(__float_as_uint(amax) >> 23, 15u), 254u);
  float factor = __uint_as_float((268 - exponent) << 23);
  if (token_block) factor *= round_to_e4m3(values, token_block == kBlockK ? amax : amax_of_32);
  const auto pair = [&](int i) {
    const int first = kPacked ? i : 2 * i, second = first + (kPacked ? 4 : 1);
    return downcast_pair<DType::kF16>(values[first] * factor, values[second] * factor);
  };
  chunk = {pair(0), pair(1), pair(2), pair(3)};
  return __uint_as_float((exponent - 14) << 23);
}

// The powers of two of a step's one or two blocks.
using Units = float2;

// The scratch: each step of each token, and then the units of each.
struct ConvertedTokens {
  uint4* chunks;
  Units* units;

  __device__ ConvertedTokens(const StreamedGemm& gemm, int step_k)
      : chunks(static_cast<uint4*>(gemm.scratch)),
        units(reinterpret_cast<Units*>(
            chunks + uint64_t{unsigned(gemm.a.rows * ceil_div(gemm.a.k, step_k))} * (step_k / 8))) {
  }
};

// Converts all live rows of `gemm.a` into `gemm.scratch`, for steps of `step_k`. The blocks' powers
// of two are multiplied by `factor`.
void launch_conversion(const StreamedGemm& gemm, int step_k, float factor, cudaStream_t stream);

}  // namespace sgmm::stream
