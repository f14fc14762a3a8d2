// The GEMM for what no tuned kernel takes. It reads most formats in any pairing, on the bfloat16
// tensor cores that every GPU has from Ampere on.
#include "common/launch.h"
#include "gemm/epilogue.cuh"
#include "gemm/sm80/mma.cuh"
#include "gemm/sm80/planes.cuh"
#include "gemm/sm80/sums.cuh"

namespace sgmm {
namespace {

using namespace sm80;

using Sums = PlainSums<kTileRows>;

struct Plan {
  Grid<Sums::kTileCols> grid;
  int a_planes, b_planes;
};

struct Shared {
  Plane a[kMostPlanes], b[kMostPlanes];
  Landing a_landing, b_landing;
};

// Loads the 16 x 16 fragment at (row, k), as quarters: rows 0 and 8 at k = 0, then at k = 8.
__device__ uint4 load_piece(const Plane& plane, bool mn_major, int row, int k) {
  const int within = lane_index() % 8;
  row += lane_index() / 8 % 2 * 8;
  k += lane_index() / 16 * 8;
  const uint16_t* line =
      &plane[mn_major ? (k + within) * kMnMajorPitch + row : (row + within) * kKMajorPitch + k];
  return mn_major ? ldmatrix<true>(line) : ldmatrix(line);
}

__device__ void multiply(Sums& sums, const Gemm& gemm, const Plane& a, const Plane& b) {
  const bool a_mn_major = gemm.a.layout == Layout::kMnMajor;
  const bool b_mn_major = gemm.b.layout == Layout::kMnMajor;
#pragma unroll
  for (int k = 0; k < kStageK; k += 16) {
    const uint4 left = load_piece(b, b_mn_major, Sums::first_col(), k);
    const uint4 right = load_piece(b, b_mn_major, Sums::first_col() + 16, k);
#pragma unroll
    for (int down = 0; down < Sums::kRows / 16; ++down) {
      const uint4 piece = load_piece(a, a_mn_major, Sums::first_row() + 16 * down, k);
      mma<DType::kBF16>(sums.values[down][0], piece, left.x, left.z);
      mma<DType::kBF16>(sums.values[down][1], piece, left.y, left.w);
      mma<DType::kBF16>(sums.values[down][2], piece, right.x, right.z);
      mma<DType::kBF16>(sums.values[down][3], piece, right.y, right.w);
    }
  }
}

template <DType kOut>
__device__ void store(const Sums& sums, const Gemm& gemm, const Tile& tile) {
#pragma unroll
  for (int across = 0; across < Sums::kCols / 8; ++across) {
    const int col = tile.b.rows.start + Sums::first_col() + 8 * across + lane_index() % 4 * 2;
    if (col >= gemm.out_pitch) break;
    const float2 group_scales = pair_or(gemm.b.group_scale, tile.group, col, gemm.b.rows, 1.f);
    const float2 biases = pair_or(gemm.bias, tile.group, col, gemm.b.rows, 0.f);
#pragma unroll
    for (int eight = 0; eight < Sums::kRows / 8; ++eight) {
      const int row = Sums::first_row() + 8 * eight + lane_index() / 4;
      if (row >= tile.a.rows.size) break;
      const float group_scale =
          value_or(gemm.a.group_scale, tile.group, tile.a.rows.start + row, 1.f);
      const float* own = &sums.values[eight / 2][across][eight % 2 * 2];
      const float2 pair{fmaf(own[0] * group_scale, group_scales.x, biases.x),
                        fmaf(own[1] * group_scale, group_scales.y, biases.y)};
      const int64_t index = (int64_t{tile.out_row + row} * gemm.out_pitch + col) >> 1;
      finish_pair<kOut>(gemm, index, pair);
    }
  }
}

extern __shared__ uint4 shared_memory[];

__global__ void __launch_bounds__(kThreads, 2)
    portable(const __grid_constant__ Gemm gemm, const Plan plan) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  zero_dead_rows(gemm);
  const Tile tile = plan.grid.locate(gemm);
  if (uniform(tile.a.rows.size) == 0) return;

  Feed a(gemm.a, tile.a, shared.a_landing), b(gemm.b, tile.b, shared.b_landing);
  Sums sums = {};
  a.fetch(0);
  b.fetch(0);
  for (int k = 0; k < tile.a.ks.size; k += kStageK) {
    cp_async_wait_all();
    bool inexact = a.deposit(shared.a, plan.a_planes);
    a.fetch(k + kStageK);
    inexact |= b.deposit(shared.b, plan.b_planes);
    b.fetch(k + kStageK);
    // Power-of-two scales leave no remainder. Planes i and j add about 2^(-8 (i + j)) of the sum.
    const int orders = __syncthreads_or(inexact) ? (gemm.full_precision ? kMostPlanes : 2) : 1;
#pragma unroll 1
    for (int i = 0; i < min(plan.a_planes, orders); ++i) {
#pragma unroll 1
      for (int j = 0; j < min(plan.b_planes, orders - i); ++j) {
        multiply(sums, gemm, shared.a[i], shared.b[j]);
      }
    }
    __syncthreads();
  }
  with_plain_format(gemm.out_dtype, [&](auto type) { store<type.value>(sums, gemm, tile); });
  cp_async_wait_all();
}

}  // namespace

void launch_portable(const Gemm& gemm, cudaStream_t stream) {
  const Plan plan{Grid<Sums::kTileCols>(gemm), planes_needed(gemm.a, gemm.full_precision),
                  planes_needed(gemm.b, gemm.full_precision)};
  launch<portable>(plan.grid.ctas(), kThreads, sizeof(Shared), stream, gemm, plan);
}

}  // namespace sgmm
