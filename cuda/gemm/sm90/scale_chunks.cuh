// Staging the scales of weights that have some for every row, such as MXFP4's.
//
// A row of scales is too short for TMA, and may start at any byte. So cp.async copies a chunk,
// which serves several stages: eight aligned words of each row. A row may start up to three bytes
// into its first word, so only 29 bytes count. A ninth word of padding avoids bank conflicts.
#pragma once

#include "common/warp.cuh"
#include "gemm/problem.h"
#include "pipeline/cp_async.cuh"

namespace sgmm::sm90 {

constexpr int kChunkWords = 8, kChunkPitch = 4 * (kChunkWords + 1);
constexpr int kChunkBytes = 4 * kChunkWords - 3;

// The scales of one row of a group's weights.
template <DType kScale>
__device__ const uint8_t* scales_of_row(const BlockScales& scales, int group, int row) {
  return static_cast<const uint8_t*>(scales.values) +
         (int64_t{group} * scales.rows + row) * scales.cols * bytes_of(kScale, 1);
}

// How far into its row of a chunk a row of scales starts.
__device__ inline int misalignment(const uint8_t* row) { return uintptr_t(row) & 3; }

// Copies the chunk that starts at byte `first`, a multiple of 4, of each of `rows` rows. Bytes past
// a row's end arrive as zeros: they meet zero elements, and must not be NaN. One warp calls it.
__device__ inline void copy_scale_chunk(uint8_t* chunk, const uint8_t* first_row, int rows,
                                        int row_bytes, int first) {
  // A lane's rows are four apart, so all are misaligned by the same amount.
  constexpr int kRowsAtOnce = 32 / kChunkWords;
  const int lane = fresh_lane_index(), own_row = lane / kChunkWords;
  const int own_byte = lane % kChunkWords * 4;
  const uint8_t* source = first_row + own_row * row_bytes;
  const int bytes = min(max(row_bytes + misalignment(source) - first - own_byte, 0), 4);
  source += (bytes ? first + own_byte : 0) - misalignment(source);
  uint8_t* target = chunk + own_row * kChunkPitch + own_byte;
#pragma unroll 8
  for (int row = 0; row < rows - own_row; row += kRowsAtOnce) {
    cp_async(target + row * kChunkPitch, source + int64_t{row} * row_bytes, bytes);
  }
}

}  // namespace sgmm::sm90
