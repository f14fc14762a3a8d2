// The two ways in which a `DactEpilogue` writes its three values: in bfloat16, or quantized as the
// `blockwise` recipe asks. For each tile it calls `begin`, then `write` for each row, and then
// `end`. The values are the gate's gradient, up's gradient, and the hidden rows. If quantized, the
// gradients are written rowwise and columnwise, and the hidden rows only columnwise.
#pragma once

#include "pipeline/named_barriers.cuh"
#include "pipeline/pipeline.cuh"
#include "quantize/hidden_values.cuh"

namespace sgmm::sm90::dact {

using enum HiddenGradient::Value;
constexpr int kValues = HiddenGradient::kValues;
constexpr DType kType = DType::kBF16;
// One warpgroup does the work. Eight lanes share a row, and each has two vectors of eight columns.
constexpr int kThreads = 128, kRowsAtOnce = kThreads / kFragmentsPerRow;
using Values = Vec8<kType>[kValues][2];

__device__ inline unsigned own_row() { return threadIdx.x % kThreads / kFragmentsPerRow; }
__device__ inline unsigned lane_in_row() { return threadIdx.x % kFragmentsPerRow; }

// The index of a window's row and column in a matrix.
__device__ inline uint64_t element_of(const Window& window, int row, unsigned col, unsigned pitch) {
  return uint64_t{unsigned(window.row + row)} * pitch + (window.col + col);
}

template <int kRows, int kRowsInFlight_ = 1>
class PlainResults {
 public:
  static constexpr int kRowsInFlight = kRowsInFlight_;

  struct Buffers {
    uint4 dh[kRows][kTile / 8];

    __device__ uint4* dh_at(unsigned row, unsigned col) { return &dh[row][col / 8]; }
  };

  __device__ static unsigned own_col(int vec) { return 8 * lane_in_row() + vec * kTile / 2; }

  // Adds up the lanes' shares of a row's dot product. The order is that of
  // quantize/hidden_gradient.cu, so the bits are the same.
  __device__ static float sum(float2 own) {
    return sum_in_lanes<kFragmentsPerRow>(own.x) + sum_in_lanes<kFragmentsPerRow>(own.y);
  }

  __device__ void begin(Buffers&, const HiddenGradient&, Pipeline<1>&) {}

  __device__ static void write(const Values& values, Buffers&, const HiddenGradient& job,
                               const Window& window, int row) {
#pragma unroll
    for (int value = 0; value < kValues; ++value) {
      const HiddenGradient::Result& result = job.results[value];
      if (row >= window.rows || !result.plain) continue;
      auto* first =
          static_cast<uint16_t*>(result.plain) + element_of(window, row, own_col(0), result.pitch);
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
  static constexpr int kRowsInFlight = 2;

  // `dh` arrives in the tile of the hidden rows, which then replace it row by row.
  struct Buffers {
    SharedTile<kType> tiles[kValues];

    __device__ uint4* dh_at(unsigned row, unsigned col) {
      return tiles[kHidden].chunk_at(row, col);
    }
  };

  __device__ static unsigned own_col(int vec) { return kFragmentSize * lane_in_row() + 8 * vec; }

  __device__ static float sum(float2 own) {
    return sum_in_lanes<kFragmentsPerRow>(__fadd_rn(own.x, own.y));
  }

  // Writes the previous tile columnwise. Its hidden rows go first, which frees their buffer for the
  // next `dh`.
  __device__ void begin(Buffers& buffers, const HiddenGradient& job, Pipeline<1>& handover) {
    if (tile_ < 0) return;
#pragma unroll 1
    for (int value = kHidden; value >= 0; --value) {
      LocalOutput output = job.results[value].columnwise;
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
    sync_epilogue<kThreads>();
  }

  // The whole warp must call it.
  __device__ static void write(const Values& values, Buffers& buffers, const HiddenGradient& job,
                               const Window& window, int row) {
    __syncwarp();  // every lane must have read its `dh` before that is overwritten
    put(values, buffers, row);
    const uint64_t first = element_of(window, row, own_col(0), job.x_pitch);
    write_rowwise<kTile>(values, job, row < window.rows, first, first / kTile, lane_in_row() == 0);
  }

  // Zeroes the tile's rows from `written` on, and notes the tile for the next `begin`.
  __device__ void end(Buffers& buffers, Pipeline<1>&, const Window& window, int group,
                      int written) {
#pragma unroll 1
    for (int row = written + own_row(); row < kTile; row += kRowsAtOnce) put({}, buffers, row);
    tile_ = first_tile(group, window.row);
    col_ = window.col;
    sync_epilogue<kThreads>();
  }

 private:
  __device__ static void put(const Values& values, Buffers& buffers, int row) {
#pragma unroll
    for (int value = 0; value < kValues; ++value) {
      for (const int j : {0, 1}) buffers.tiles[value].put(row, own_col(j), values[value][j]);
    }
  }

  int tile_ = -1, col_ = 0;  // the tile that is yet to be written columnwise
};

}  // namespace sgmm::sm90::dact
