// The format in which tokens multiply quantized weights: float16, with a power-of-two token scale
// for each 128 elements. That is exact down to 2^-31 of the block's largest element, and below that
// off by at most 2^-39 of it. A thread converts a chunk of eight elements, and first rounds them to
// E4M3 if the recipe quantizes tokens.
#pragma once

#include "common/scale_formulas.cuh"
#include "common/vectors.cuh"
#include "gemm/stream/stream.h"

namespace sgmm::stream {

constexpr int kBlockK = 128, kChunksPerBlock = kBlockK / 8;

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

// Converts `chunk`, which holds elements of `dtype`, and returns its block's token scale. The whole
// warp must call it, with a block in each 16 lanes. For 4-bit (`kPacked`) weights it reorders the
// elements to 0 4 1 5 2 6 3 7, which is the order in which those weights unpack.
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
  for (const float value : values) amax = max_nan(amax, fabsf(value));
#pragma unroll
  for (int lanes = 1; lanes < kChunksPerBlock; lanes *= 2) {
    amax = max_nan(amax, __shfl_xor_sync(kWholeWarp, amax, lanes));
    if (lanes == 2) amax_of_32 = amax;
  }
  // The scale brings the largest element to between 2^14 and 2^15.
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

// The token scales of a step's one or two blocks.
using TokenScales = float2;

// The layout of the scratch buffer: float16 elements [token][step][step_k], and then their scales
// [token][step].
struct ConvertedTokens {
  uint4* chunks;
  TokenScales* scales;

  __device__ ConvertedTokens(const StreamedGemm& gemm, int step_k)
      : chunks(static_cast<uint4*>(gemm.scratch)),
        scales(reinterpret_cast<TokenScales*>(
            chunks + uint64_t{unsigned(gemm.a.rows * ceil_div(gemm.a.k, step_k))} * (step_k / 8))) {
  }
};

// Converts all live rows of `gemm.a` into `gemm.scratch`, for steps of `step_k`. The token scales
// are multiplied by `factor`.
void launch_conversion(const StreamedGemm& gemm, int step_k, float factor, cudaStream_t stream);

}  // namespace sgmm::stream
