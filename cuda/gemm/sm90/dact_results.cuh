// The two ways in which a `DactEpilogue` writes its values: as they are, or in `blockwise`.
#pragma once

#include "pipeline/pipeline.cuh"
#include "quantize/hidden_values.cuh"

namespace sgmm::sm90::dact {

using enum HiddenGradient::Value;
constexpr int kValues = HiddenGradient::kValues;
constexpr DType kType = DType::kBF16;
// One warpgroup does the work. Eight lanes share a row, and each has twice eight of its columns.
constexpr int kThreads = 128, kRowsAtOnce = kThreads / kPiecesPerRow;
using Values = Eight<kType>[kValues][2];

__device__ inline unsigned own_row() { return threadIdx.x % kThreads / kPiecesPerRow; }
__device__ inline unsigned own_piece() { return threadIdx.x % kPiecesPerRow; }

// The index of a window's row and column in a matrix.
__device__ inline uint64_t element_of(const Window& window, int row, unsigned col, unsigned pitch) {
  return uint64_t{unsigned(window.row + row)} * pitch + (window.col + col);
}

template <int kRows>
class PlainResults {
 public:
  static constexpr int kBatch = 1;  // rows whose loads a thread has in flight

  struct Buffers {
    uint4 dh[kRows][kTile / 8];

    __device__ uint4* dh_at(unsigned row, unsigned col) { return &dh[row][col / 8]; }
  };

  __device__ static unsigned own_col(int eight) { return 8 * own_piece() + eight * kTile / 2; }

  // The sum of a row's shares, in the order that the separate pass takes.
  __device__ static float sum(float2 own) {
    return sum_in_lanes<kPiecesPerRow>(own.x) + sum_in_lanes<kPiecesPerRow>(own.y);
  }

  __device__ void begin(Buffers&, const HiddenGradient&, Pipeline<1>&) {}

  __device__ static void write(const Values& values, Buffers&, const HiddenGradient& job,
                               const Window& window, int row) {
#pragma unroll
    for (int value = 0; value < kValues; ++value) {
      const HiddenGradient::Sink& sink = job.sinks[value];
      if (row >= window.rows || !sink.plain) continue;
      auto* first =
          static_cast<uint16_t*>(sink.plain) + element_of(window, row, own_col(0), sink.pitch);
      for (const int j : {0, 1}) values[value][j].store(first, j * kTile / 2);
    }
  }

  __device__ void end(Buffers&, Pipeline<1>& handover, const Window&, int, int) {
    handover.release(0);
  }
};

// Rowwise results come from registers. Columnwise ones go through shared memory, and are written
// while the next tile's first loads are in flight.
class QuantizedResults {
 public:
  static constexpr int kBatch = 2;

  // `dh` arrives in the tile of the hidden rows, which then replace it row by row.
  struct Buffers {
    SharedTile<kType> tiles[kValues];

    __device__ uint4* dh_at(unsigned row, unsigned col) {
      return tiles[kHidden].chunk_at(row, col);
    }
  };

  __device__ static unsigned own_col(int eight) { return kPiece * own_piece() + 8 * eight; }

  __device__ static float sum(float2 own) {
    return sum_in_lanes<kPiecesPerRow>(__fadd_rn(own.x, own.y));
  }

  // Writes the previous tile columnwise. Its hidden rows go first, which makes room for `dh`.
  __device__ void begin(Buffers& buffers, const HiddenGradient& job, Pipeline<1>& handover) {
    if (tile_ < 0) return;
#pragma unroll 1
    for (int value = kHidden; value >= 0; --value) {
      LocalOutput output = job.sinks[value].columnwise;
      output.block = kTile;
      if (output.data) {
#pragma unroll
        for (int first = 0; first < kQuantizeThreads; first += kThreads) {
          write_columns(buffers.tiles[value], output, tile_, {0, kTile, col_, kTile},
                        first + threadIdx.x % kThreads);
        }
      }
      if (value == kHidden) handover.release(0);
    }
    sync_warpgroup();
  }

  // For a whole warp.
  __device__ static void write(const Values& values, Buffers& buffers, const HiddenGradient& job,
                               const Window& window, int row) {
    __syncwarp();  // until its lanes have read these rows of `dh`
    put(values, buffers, row);
    const uint64_t first = element_of(window, row, own_col(0), job.x_pitch);
    write_rowwise<kTile>(values, job, row < window.rows, first, first / kTile, own_piece() == 0);
  }

  // Zeroes the rows that `write` has not had.
  __device__ void end(Buffers& buffers, Pipeline<1>&, const Window& window, int group,
                      int written) {
#pragma unroll 1
    for (int row = written + own_row(); row < kTile; row += kRowsAtOnce) put({}, buffers, row);
    tile_ = first_tile(group, window.row);
    col_ = window.col;
    sync_warpgroup();
  }

 private:
  __device__ static void put(const Values& values, Buffers& buffers, int row) {
#pragma unroll
    for (int value = 0; value < kValues; ++value) {
      for (const int j : {0, 1}) buffers.tiles[value].put(row, own_col(j), values[value][j]);
    }
  }

  __device__ static void sync_warpgroup() {
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
  }

  int tile_ = -1, col_ = 0;  // of what is yet to be written columnwise
};

}  // namespace sgmm::sm90::dact
