// Column sums for each group, in a fixed order: within each tile, and then over a group's tiles.
#pragma once

#include "quantize/fusions.cuh"

namespace sgmm {

// Lives in shared memory.
class TileSums {
 public:
  // Takes the sums that `fill` left. For the whole CTA.
  __device__ void post(const float (&sums)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float of_warp = sums[i] + __shfl_xor_sync(kWholeWarp, sums[i], 16);
      if (lane_index() < 16) of_warps_[threadIdx.x / 32][i][lane_index()] = of_warp;
    }
  }

  // After a barrier.
  __device__ void store(float* columns, int count) const {
    if (threadIdx.x >= count) return;
    float sum = 0.f;
#pragma unroll
    for (const auto& of_warp : of_warps_) sum += of_warp[threadIdx.x % 8][threadIdx.x / 8];
    columns[threadIdx.x] = sum;
  }

 private:
  float of_warps_[kQuantizeThreads / 32][8][kTile / 8 + 4];
};

constexpr int kSumWarps = 8;

// A CTA sums 32 columns of one group, each warp taking every eighth tile.
static __global__ void sum_tiles(const __grid_constant__ Quantization job) {
  __shared__ float of_warps[kSumWarps][32];
  const int strips = ceil_div(job.cols, 32), warp = threadIdx.x / 32;
  const int group = blockIdx.x / strips, col = blockIdx.x % strips * 32 + lane_index();
  Span tiles{group * job.tiles_per_member(), job.tiles_per_member()};
  if (job.bounds.spans) {
    const Span rows = span_of(job.bounds, group);
    tiles = {first_tile(group, rows.start), ceil_div(rows.size, kTile)};
  }
  float sum = 0.f;
  for (int tile = tiles.start + warp; col < job.cols && tile < tiles.end(); tile += kSumWarps) {
    sum += job.tile_sums[int64_t{tile} * job.cols + col];
  }
  of_warps[warp][lane_index()] = sum;
  __syncthreads();
  if (warp > 0 || col >= job.cols) return;
  for (int other = 1; other < kSumWarps; ++other) sum += of_warps[other][lane_index()];
  job.dbias[int64_t{group} * job.cols + col] = sum;
}

}  // namespace sgmm
