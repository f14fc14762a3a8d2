// The GEMM for what no tuned kernel takes. It reads most formats in any pairing, on the bfloat16
// tensor cores that every GPU has from Ampere on.
#include "gemm/sm80/frame.cuh"
#include "gemm/sm80/mma.cuh"
#include "gemm/sm80/planes.cuh"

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

static_assert(sizeof(Epilogue<Sums>) <= sizeof(Shared));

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
  // The epilogue reuses the shared memory, so no copy may still be on its way there.
  cp_async_wait_all();
  __syncthreads();
  reinterpret_cast<Epilogue<Sums>*>(shared_memory)->store(sums, gemm, tile);
}

}  // namespace

void launch_portable(const Gemm& gemm, cudaStream_t stream) {
  const Plan plan{Grid<Sums::kTileCols>(gemm), planes_needed(gemm.a, gemm.full_precision),
                  planes_needed(gemm.b, gemm.full_precision)};
  launch<portable>(plan.grid.ctas(), kThreads, sizeof(Shared), stream, gemm, plan);
}

}  // namespace sgmm
