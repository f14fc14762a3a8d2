// What every GEMM epilogue needs: group scales, bias, and stores in the result's type.
#pragma once

#include "common/casts.cuh"
#include "gemm/problem.h"

namespace sgmm {

__device__ inline float value_or(const GroupVector& source, int group, int row, float absent) {
  return source.values ? __ldg(source.at(group, row)) : absent;
}

// The entries at `row` and the next. The result's padding, past `rows`, repeats the last.
__device__ inline float2 pair_or(const GroupVector& source, int group, int row, int rows,
                                 float absent) {
  return {value_or(source, group, min(row, rows - 1), absent),
          value_or(source, group, min(row + 1, rows - 1), absent)};
}

// Loads pair number `index` of a float32, bfloat16 or float16 array.
template <DType kType>
__device__ float2 load_pair(const void* array, int64_t index) {
  if constexpr (kType == DType::kF32) {
    return static_cast<const float2*>(array)[index];
  } else {
    return upcast_pair<kType>(static_cast<const uint32_t*>(array)[index]);
  }
}

// Stores pair number `index` of a float32, bfloat16 or float16 array.
template <DType kType>
__device__ void store_pair(void* array, int64_t index, float2 pair) {
  if constexpr (kType == DType::kF32) {
    static_cast<float2*>(array)[index] = pair;
  } else {
    static_cast<uint32_t*>(array)[index] = downcast_pair<kType>(pair.x, pair.y);
  }
}

// Stores pair number `index` of the result, or adds it to what is there.
template <DType kType>
__device__ void finish_pair(const Gemm& gemm, int64_t index, float2 pair) {
  if (gemm.accumulate) {
    const float2 existing = load_pair<kType>(gemm.out, index);
    pair = {pair.x + existing.x, pair.y + existing.y};
  }
  store_pair<kType>(gemm.out, index, pair);
}

}  // namespace sgmm
