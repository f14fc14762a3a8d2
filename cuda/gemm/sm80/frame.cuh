// The frame of the tuned mma.sync GEMMs. A `Mainloop` type is the kernel's shared memory, and
// adds one tile to its `Sums`.
#pragma once

#include <algorithm>

#include "common/launch.h"
#include "gemm/epilogue.cuh"
#include "gemm/sm80/sums.cuh"
#include "pipeline/cp_async.cuh"

namespace sgmm::sm80 {

// The most that a CTA can have on Ada and on the smaller GPUs of Ampere and Blackwell.
constexpr int kSharedLimit = 99 << 10;

// Each warp passes half of its rows at a time through shared memory, so that a lane stores eight
// neighbours.
template <class Sums>
class Epilogue {
  static constexpr int kLanesOfRow = Sums::kCols / 8, kRowsOfPass = 32 / kLanesOfRow;
  static constexpr int kPatchRows = Sums::kRows / 2;

 public:
  __device__ void store(const Sums& sums, const Gemm& gemm, const Tile& tile) {
    Columns columns{tile.b.rows.start + Sums::first_col() + own_col()};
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
      for (int line = 0; line < kPatchRows; line += 16) {
        sums.write(own_patch() + line, (half * kPatchRows + line) / 16);
      }
      __syncwarp();
      if (columns.first >= gemm.out_pitch) continue;
      with_plain_format(gemm.out_dtype, [&](auto type) {
        store_patch<type.value>(gemm, tile, Sums::first_row() + half * kPatchRows, columns);
      });
    }
  }

 private:
  // This lane's eight.
  struct Columns {
    int first;
    float scales[8], biases[8];
  };

  __device__ static int own_col() { return lane_index() % kLanesOfRow * 8; }
  __device__ auto* own_patch() { return patches_[threadIdx.x / 32]; }

  template <DType kOut>
  __device__ void store_patch(const Gemm& gemm, const Tile& tile, int first_row,
                              const Columns& columns) {
    const int lines = min(tile.a.rows.size - first_row, kPatchRows);
    int line = lane_index() / kLanesOfRow;
    int64_t index = int64_t{tile.out_row + first_row + line} * gemm.out_pitch + columns.first;
    auto* out = static_cast<Eight<kOut>*>(gemm.out) + (index >> 3);
#pragma unroll 1
    for (; line < lines; line += kRowsOfPass, out += int64_t{kRowsOfPass} * (gemm.out_pitch >> 3)) {
      const float scale =
          value_or(gemm.a.group_scale, tile.group, tile.a.rows.start + first_row + line, 1.f);
      const auto eight =
          *reinterpret_cast<const Eight<DType::kF32>*>(&own_patch()[line][own_col()]);
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = fmaf(eight[i] * scale, columns.scales[i], columns.biases[i]);
      }
      store_result<Eight<kOut>>(out, 0, values, gemm.accumulate);
    }
  }

  Sums::Line patches_[kThreads / 32][kPatchRows];
};

extern __shared__ __align__(128) uint8_t shared_memory[];

template <class Mainloop, class Sums = Mainloop::Sums>
__global__ void __launch_bounds__(kThreads, 1)
    mma_gemm(const __grid_constant__ Gemm gemm, const Grid<Sums::kTileCols> grid) {
  zero_dead_rows(gemm);
  const Tile tile = grid.locate(gemm);
  if (uniform(tile.a.rows.size) == 0) return;
  Sums sums = {};
#pragma unroll 1
  for (int pair = 0; pair < gemm.plane_pairs.count; ++pair) {
    reinterpret_cast<Mainloop*>(shared_memory)->run(sums, gemm, tile, pair);
    cp_async_wait_all();
    __syncthreads();
  }
  reinterpret_cast<Epilogue<Sums>*>(shared_memory)->store(sums, gemm, tile);
}

template <class Mainloop, Target kTarget = Target::kAnyGpu>
void launch_mma(const Gemm& gemm, cudaStream_t stream) {
  using Sums = Mainloop::Sums;
  constexpr int kSharedBytes = std::max(sizeof(Mainloop), sizeof(Epilogue<Sums>));
  static_assert(kSharedBytes <= kSharedLimit);
  const Grid<Sums::kTileCols> grid(gemm);
  launch<mma_gemm<Mainloop>, kTarget>(grid.ctas(), kThreads, kSharedBytes, stream, gemm, grid);
}

}  // namespace sgmm::sm80
