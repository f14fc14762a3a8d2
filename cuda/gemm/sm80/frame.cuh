// The frame of the tuned mma.sync GEMMs. A `Mainloop` type is the kernel's shared memory, and
// multiplies one tile. It may have `kProducers` further threads, which `produce` its operands.
#pragma once

#include "common/launch.h"
#include "common/vectors.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm80/tiles.cuh"
#include "pipeline/cp_async.cuh"

namespace sgmm::sm80 {

// The most that a CTA can have on Ada and on the smaller GPUs of Ampere and Blackwell.
constexpr int kSharedLimit = 99 << 10;

// Each warp passes 16 rows at a time through shared memory, so that a lane stores eight neighbours.
template <int kTileCols>
class Epilogue {
  static constexpr int kWarpCols = kTileCols / 4, kLanesOfRow = kWarpCols / 8;
  using Patch = float[16][kWarpCols + 8];

 public:
  __device__ void store(const Accumulator<kTileCols>& acc, const Gemm& gemm, const Tile& tile) {
    Patch& patch = patches_[threadIdx.x / 32];
    const int lane = lane_index(), own_col = lane % kLanesOfRow * 8;
    const int col = tile.b.rows.start + warp_col<kTileCols>() + own_col;
    float group_scales[8], biases[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      group_scales[i] =
          value_or(gemm.b.group_scale, tile.group, min(col + i, gemm.b.rows - 1), 1.f);
      biases[i] = value_or(gemm.bias, tile.group, min(col + i, gemm.b.rows - 1), 0.f);
    }
#pragma unroll
    for (int down = 0; down < kWarpRows / 16; ++down) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kWarpCols / 4; ++i) {
        const float* pair = &acc[down][i / 2][i % 2 * 2];
        reinterpret_cast<float2*>(patch[lane / 4 + i % 2 * 8])[i / 2 * 4 + lane % 4] = {pair[0],
                                                                                        pair[1]};
      }
      __syncwarp();
#pragma unroll 1
      for (int line = lane / kLanesOfRow; line < 16; line += 32 / kLanesOfRow) {
        const int row = warp_row() + 16 * down + line;
        if (row >= tile.a.rows.size || col >= gemm.out_pitch) break;
        const float scale = value_or(gemm.a.group_scale, tile.group, tile.a.rows.start + row, 1.f);
        const auto sums = *reinterpret_cast<const Eight<DType::kF32>*>(&patch[line][own_col]);
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = fmaf(sums[i] * scale, group_scales[i], biases[i]);
        store_eight(gemm, int64_t{tile.out_row + row} * gemm.out_pitch + col, values);
      }
    }
  }

 private:
  __device__ static void store_eight(const Gemm& gemm, int64_t index, float (&values)[8]) {
    with_plain_format(gemm.out_dtype, [&](auto type) {
      if (gemm.accumulate) {
        const auto existing = static_cast<const Eight<type.value>*>(gemm.out)[index / 8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] += existing[i];
      }
      Eight<type.value>::round(values).store(gemm.out, index);
    });
  }

  Patch patches_[kThreads / 32];
};

extern __shared__ __align__(128) uint8_t shared_memory[];

template <class Mainloop>
__global__ void __launch_bounds__(kThreads + Mainloop::kProducers, 1)
    mma_gemm(const __grid_constant__ Gemm gemm, const Grid<Mainloop::kTileCols> grid) {
  constexpr int kTileCols = Mainloop::kTileCols;
  zero_dead_rows(gemm);
  const Tile tile = grid.locate(gemm);
  if (uniform(tile.a.rows.size) == 0) return;
  const auto for_each_pair = [&](auto work) {
#pragma unroll 1
    for (int pair = 0; pair < gemm.plane_pairs.count; ++pair) {
      work(*reinterpret_cast<Mainloop*>(shared_memory), pair);
      cp_async_wait_all();
      sync_roles<kThreads + Mainloop::kProducers>();
    }
  };
  if constexpr (Mainloop::kProducers > 0) {
    if (uniform(threadIdx.x) >= kThreads) {
      return for_each_pair([&](Mainloop& loop, int pair) { loop.produce(gemm, tile, pair); });
    }
  }
  Accumulator<kTileCols> acc = {};
  for_each_pair([&](Mainloop& loop, int pair) { loop.run(acc, gemm, tile, pair); });
  reinterpret_cast<Epilogue<kTileCols>*>(shared_memory)->store(acc, gemm, tile);
}

template <class Mainloop, Target kTarget = Target::kAnyGpu>
void launch_mma(const Gemm& gemm, cudaStream_t stream) {
  static_assert(sizeof(Epilogue<Mainloop::kTileCols>) <= sizeof(Mainloop));
  static_assert(sizeof(Mainloop) <= kSharedLimit);
  const Grid<Mainloop::kTileCols> grid(gemm);
  launch<mma_gemm<Mainloop>, kTarget>(grid.ctas(), kThreads + Mainloop::kProducers,
                                      sizeof(Mainloop), stream, gemm, grid);
}

}  // namespace sgmm::sm80
