// The kernel that the tuned mma.sync GEMMs share, and its epilogue. Each CTA computes one tile.
//
// A `Mainloop` object is the kernel's shared memory. Its `run` adds the tile's product over all of
// K to a `Mainloop::Accumulator`. The epilogue then reuses that memory.
#pragma once

#include <algorithm>

#include "common/launch.h"
#include "gemm/epilogue.cuh"
#include "gemm/sm80/accumulators.cuh"
#include "pipeline/cp_async.cuh"

namespace sgmm::sm80 {

// The most that a CTA can have on Ada and on the smaller GPUs of Ampere and Blackwell.
constexpr int kSharedLimit = 99 << 10;

// Applies group scales and bias, and stores the tile. Each warp passes half of its rows at a time
// through a patch of shared memory, so that a lane can store eight neighbouring columns at once.
template <class Accumulator>
class Epilogue {
  static constexpr int kLanesPerRow = Accumulator::kCols / 8, kRowsPerPass = 32 / kLanesPerRow;
  static constexpr int kPatchRows = Accumulator::kRows / 2;

 public:
  __device__ void store(const Accumulator& acc, const Gemm& gemm, const Tile& tile) {
    Columns columns{tile.b.rows.start + Accumulator::first_col() + own_col()};
#pragma unroll
    for (int i = 0; i < 8; ++i) columns.scales[i] = 1.f;
    if (gemm.b.group_scale.values || gemm.bias.values) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int col = min(columns.first + i, gemm.b.rows - 1);
        columns.scales[i] = value_or(gemm.b.group_scale, tile.group, col, 1.f);
        columns.biases[i] = value_or(gemm.bias, tile.group, col, 0.f);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      __syncwarp();
#pragma unroll
      for (int row = 0; row < kPatchRows; row += 16) {
        acc.write(own_patch() + row, (half * kPatchRows + row) / 16);
      }
      __syncwarp();
      if (columns.first >= gemm.out_pitch) continue;
      with_plain_format(gemm.out_dtype, [&](auto type) {
        store_patch<type.value>(gemm, tile, Accumulator::first_row() + half * kPatchRows, columns);
      });
    }
  }

 private:
  // The eight columns that this lane stores.
  struct Columns {
    int first;
    float scales[8], biases[8];
  };

  __device__ static int own_col() { return lane_index() % kLanesPerRow * 8; }
  __device__ auto* own_patch() { return patches_[threadIdx.x / 32]; }

  template <DType kOut>
  __device__ void store_patch(const Gemm& gemm, const Tile& tile, int first_row,
                              const Columns& columns) {
    const int rows = min(tile.a.rows.size - first_row, kPatchRows);
    int row = lane_index() / kLanesPerRow;
    int64_t index = int64_t{tile.out_row + first_row + row} * gemm.out_pitch + columns.first;
    auto* out = static_cast<Vec8<kOut>*>(gemm.out) + (index >> 3);
#pragma unroll 1
    for (; row < rows; row += kRowsPerPass, out += int64_t{kRowsPerPass} * (gemm.out_pitch >> 3)) {
      const float scale =
          value_or(gemm.a.group_scale, tile.group, tile.a.rows.start + first_row + row, 1.f);
      const auto vec = *reinterpret_cast<const Vec8<DType::kF32>*>(&own_patch()[row][own_col()]);
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = fmaf(vec[i] * scale, columns.scales[i], columns.biases[i]);
      }
      store_result<Vec8<kOut>>(out, 0, values, gemm.accumulate);
    }
  }

  Accumulator::PatchRow patches_[kThreads / 32][kPatchRows];
};

extern __shared__ __align__(128) uint8_t shared_memory[];

template <class Mainloop, class Accumulator = Mainloop::Accumulator>
__global__ void __launch_bounds__(kThreads, 1)
    mma_gemm(const __grid_constant__ Gemm gemm, const Grid<Accumulator::kTileCols> grid) {
  zero_dead_rows(gemm);
  const Tile tile = grid.locate(gemm);
  if (warp_uniform(tile.a.rows.size) == 0) return;
  Accumulator acc = {};
#pragma unroll 1
  for (int plane_pair = 0; plane_pair < gemm.plane_pairs.count; ++plane_pair) {
    reinterpret_cast<Mainloop*>(shared_memory)->run(acc, gemm, tile, plane_pair);
    cp_async_wait_all();
    __syncthreads();
  }
  reinterpret_cast<Epilogue<Accumulator>*>(shared_memory)->store(acc, gemm, tile);
}

template <class Mainloop, Target kTarget = Target::kAnyGpu>
void launch_mma(const Gemm& gemm, cudaStream_t stream) {
  using Accumulator = Mainloop::Accumulator;
  constexpr int kSharedBytes = std::max(sizeof(Mainloop), sizeof(Epilogue<Accumulator>));
  static_assert(kSharedBytes <= kSharedLimit);
  const Grid<Accumulator::kTileCols> grid(gemm);
  launch<mma_gemm<Mainloop>, kTarget>(grid.ctas(), kThreads, kSharedBytes, stream, gemm, grid);
}

}  // namespace sgmm::sm80
