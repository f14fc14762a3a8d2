// The second step of a bias's gradient: it adds up the column sums of each group's tiles, in a
// fixed order.
#include "common/groups.cuh"
#include "common/launch.h"
#include "quantize/quantize.h"

namespace sgmm {
namespace {

constexpr int kSumWarps = 8;

// A CTA sums 32 columns of one group, each warp taking every eighth tile.
__global__ void sum_tiles(const Bounds bounds, const int cols, const float* tile_sums,
                          float* dbias) {
  __shared__ float warp_sums[kSumWarps][32];
  const int strips = ceil_div(cols, 32), warp = threadIdx.x / 32;
  const int group = blockIdx.x / strips, col = blockIdx.x % strips * 32 + lane_index();
  const int per_matrix = ceil_div(bounds.rows, kTile);
  Span tiles{group * per_matrix, per_matrix};
  if (bounds.spans) {
    const Span rows = span_of(bounds, group);
    tiles = {first_tile(group, rows.start), ceil_div(rows.size, kTile)};
  }
  float sum = 0.f;
  for (int tile = tiles.start + warp; col < cols && tile < tiles.end(); tile += kSumWarps) {
    sum += tile_sums[int64_t{tile} * cols + col];
  }
  warp_sums[warp][lane_index()] = sum;
  __syncthreads();
  if (warp > 0 || col >= cols) return;
  for (int other = 1; other < kSumWarps; ++other) sum += warp_sums[other][lane_index()];
  dbias[int64_t{group} * cols + col] = sum;
}

}  // namespace

void launch_sum_tiles(const Bounds& bounds, int cols, const float* tile_sums, float* dbias,
                      cudaStream_t stream) {
  launch<sum_tiles>(int64_t{bounds.groups} * ceil_div(cols, 32), 32 * kSumWarps, 0, stream, bounds,
                    cols, tile_sums, dbias);
}

}  // namespace sgmm
