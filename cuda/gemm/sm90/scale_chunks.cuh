// Staging the scales of weights that have some for every row, such as MXFP4's.
//
// A row of scales is too short for TMA, and may start at any byte. So cp.async copies a chunk,
// which serves several stages: a few aligned vectors of each row.
#pragma once

#include <bit>

#include "common/warp.cuh"
#include "gemm/problem.h"
#include "pipeline/cp_async.cuh"

namespace sgmm::sm90 {

// The scales of one row of a group's weights.
template <DType kScale>
__device__ const uint8_t* scales_of_row(const BlockScales& scales, int group, int row) {
  return static_cast<const uint8_t*>(scales.values) +
         (int64_t{group} * scales.rows + row) * scales.cols * bytes_of(kScale, 1);
}

// In shared memory a chunk has `kVectors` vectors of each row, and `kPitch` bytes between rows.
// That pitch should be an odd number of vectors, to spread the rows over the banks.
template <int kVectorBytes, int kVectors, int kPitch_>
struct ScaleChunk {
  static constexpr int kPitch = kPitch_;
  // How many bytes of a row it holds, however far into its first vector the row starts.
  static constexpr int kBytes = (kVectors - 1) * kVectorBytes + 1;

  __device__ static int misalignment(const uint8_t* row) { return uintptr_t(row) % kVectorBytes; }

  // Copies the chunk that starts at byte `first` of each of `rows` rows. `first` is a multiple of
  // a vector. Bytes past a row's end arrive as zeros: they meet zero elements, and must not be NaN.
  // One warp calls it.
  template <int kUnrolled>
  __device__ static void copy(uint8_t* chunk, const uint8_t* first_row, int rows, int row_bytes,
                              int first) {
    constexpr int kLanesPerRow = std::bit_ceil(unsigned{kVectors});
    const int lane = fresh_lane_index(), own_byte = lane % kLanesPerRow * kVectorBytes;
    if (own_byte >= kVectors * kVectorBytes) return;
    // Rows that are `kVectorBytes` apart are misaligned by the same amount.
#pragma unroll 1
    for (int round = 0; round < kVectorBytes; round += 32 / kLanesPerRow) {
      const int own_row = round + lane / kLanesPerRow;
      const uint8_t* source = first_row + own_row * row_bytes;
      const int bytes =
          min(max(row_bytes + misalignment(source) - first - own_byte, 0), kVectorBytes);
      source += (bytes ? first + own_byte : 0) - misalignment(source);
      uint8_t* target = chunk + own_row * kPitch + own_byte;
#pragma unroll kUnrolled
      for (int row = 0; row < rows - own_row; row += kVectorBytes) {
        cp_async<kVectorBytes>(target + row * kPitch, source + int64_t{row} * row_bytes, bytes);
      }
    }
  }
};

}  // namespace sgmm::sm90
