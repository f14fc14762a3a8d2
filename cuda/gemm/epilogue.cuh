// What every GEMM epilogue needs: group scales, bias, and stores in the result's type.
#pragma once

#include "common/vectors.cuh"
#include "gemm/problem.h"

namespace sgmm {

// Reads one entry of `source`, or returns `absent` if the call has no such vector.
__device__ inline float value_or(const GroupVector& source, int group, int row, float absent) {
  return source.values ? __ldg(source.at(group, row)) : absent;
}

// Reads the entries for `row` and `row + 1`. Those of the result's padding, from `rows` on, repeat
// the last entry.
__device__ inline float2 pair_or(const GroupVector& source, int group, int row, int rows,
                                 float absent) {
  return {value_or(source, group, min(row, rows - 1), absent),
          value_or(source, group, min(row + 1, rows - 1), absent)};
}

// Rounds `values`, and stores them as vector number `index` of `out`. `Vector` is a `Vec1`, a
// `Vec2` or an `Vec8`. With `accumulate`, what is there already is added first. If `out` were
// passed by value, ptxas would branch around that load in place of predicating it.
template <class Vector, int kCount>
__device__ void store_result(void* const& out, int64_t index, float (&values)[kCount],
                             bool accumulate) {
  if (accumulate) {
    const Vector existing = static_cast<const Vector*>(out)[index];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += existing[i];
  }
  static_cast<Vector*>(out)[index] = Vector::round(values);
}

}  // namespace sgmm
