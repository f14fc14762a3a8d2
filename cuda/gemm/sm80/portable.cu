// The GEMM for what no tuned kernel takes. It reads most formats in any pairing, on the bfloat16
// tensor cores that every GPU has from Ampere on.
#include "gemm/sm80/kernel.cuh"
#include "gemm/sm80/mma.cuh"
#include "gemm/sm80/planes.cuh"

namespace sgmm {
namespace {

using namespace sm80;

using Accumulator = PlainAccumulator<kTileRows>;

struct Plan {
  Grid<Accumulator::kTileCols> grid;
  int a_planes, b_planes;
};

struct Shared {
  Plane a[kMaxPlanes], b[kMaxPlanes];
  RawStage a_raw, b_raw;
};

// Loads the 16 x 16 fragment at (row, k). Its four words are rows 0-7 and 8-15 of the first eight
// values of K, and then of the second eight.
__device__ uint4 load_plane_fragment(const Plane& plane, bool mn_major, int row, int k) {
  const int within = lane_index() % 8;
  row += lane_index() / 8 % 2 * 8;
  k += lane_index() / 16 * 8;
  const uint16_t* address =
      &plane[mn_major ? (k + within) * kMnMajorPitch + row : (row + within) * kKMajorPitch + k];
  return mn_major ? ldmatrix<true>(address) : ldmatrix(address);
}

__device__ void multiply(Accumulator& acc, const Gemm& gemm, const Plane& a, const Plane& b) {
  const bool a_mn_major = gemm.a.layout == Layout::kMnMajor;
  const bool b_mn_major = gemm.b.layout == Layout::kMnMajor;
#pragma unroll
  for (int k = 0; k < kStageK; k += 16) {
    const uint4 left = load_plane_fragment(b, b_mn_major, Accumulator::first_col(), k);
    const uint4 right = load_plane_fragment(b, b_mn_major, Accumulator::first_col() + 16, k);
#pragma unroll
    for (int m = 0; m < Accumulator::kRows / 16; ++m) {
      const uint4 fragment =
          load_plane_fragment(a, a_mn_major, Accumulator::first_row() + 16 * m, k);
      mma<DType::kBF16>(acc.values[m][0], fragment, left.x, left.z);
      mma<DType::kBF16>(acc.values[m][1], fragment, left.y, left.w);
      mma<DType::kBF16>(acc.values[m][2], fragment, right.x, right.z);
      mma<DType::kBF16>(acc.values[m][3], fragment, right.y, right.w);
    }
  }
}

static_assert(sizeof(Epilogue<Accumulator>) <= sizeof(Shared));

__global__ void __launch_bounds__(kThreads, 2)
    portable(const __grid_constant__ Gemm gemm, const Plan plan) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  zero_dead_rows(gemm);
  const Tile tile = plan.grid.locate(gemm);
  if (warp_uniform(tile.a.rows.size) == 0) return;

  PlaneLoader a(gemm.a, tile.a, shared.a_raw), b(gemm.b, tile.b, shared.b_raw);
  Accumulator acc = {};
  a.fetch(0);
  b.fetch(0);
  for (int k = 0; k < tile.a.ks.size; k += kStageK) {
    cp_async_wait_all();
    bool inexact = a.write_planes(shared.a, plan.a_planes);
    a.fetch(k + kStageK);
    inexact |= b.write_planes(shared.b, plan.b_planes);
    b.fetch(k + kStageK);
    // Planes i and j add about 2^(-8 (i + j)) of the sum, so only pairs with i + j < `orders` are
    // multiplied. If nothing left a remainder, as with power-of-two scales, the first planes
    // suffice.
    const int orders = __syncthreads_or(inexact) ? (gemm.full_precision ? kMaxPlanes : 2) : 1;
#pragma unroll 1
    for (int i = 0; i < min(plan.a_planes, orders); ++i) {
#pragma unroll 1
      for (int j = 0; j < min(plan.b_planes, orders - i); ++j) {
        multiply(acc, gemm, shared.a[i], shared.b[j]);
      }
    }
    __syncthreads();
  }
  // The epilogue reuses the shared memory, so no copy may still be on its way there.
  cp_async_wait_all();
  __syncthreads();
  reinterpret_cast<Epilogue<Accumulator>*>(shared_memory)->store(acc, gemm, tile);
}

}  // namespace

void launch_portable(const Gemm& gemm, cudaStream_t stream) {
  const Plan plan{Grid<Accumulator::kTileCols>(gemm), planes_needed(gemm.a, gemm.full_precision),
                  planes_needed(gemm.b, gemm.full_precision)};
  launch<portable>(plan.grid.ctas(), kThreads, sizeof(Shared), stream, gemm, plan);
}

}  // namespace sgmm
