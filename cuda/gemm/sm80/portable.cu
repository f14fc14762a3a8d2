// Any two operands, on the bfloat16 tensor cores that every GPU has from Ampere on.
#include "common/launch.h"
#include "gemm/epilogue.cuh"
#include "gemm/sm80/planes.cuh"

namespace sgmm {
namespace {

using namespace sm80;

// Eight warps, two down and four across, each with 4 x 4 instructions of 16 x 8.
constexpr int kWarpRows = 64, kWarpCols = 32;
constexpr int kBand = 8, kZeroingCtas = 256;
using Accumulator = float[kWarpRows / 16][kWarpCols / 8][4];

struct Plan {
  int row_tiles, col_tiles;
  int a_planes, b_planes;
};

struct Shared {
  Plane a[kMostPlanes], b[kMostPlanes];
  Landing a_landing, b_landing;
};

struct Tile {
  int group, out_row;
  Panel a, b;
};

__device__ Panel contracted_panel(const Operand& operand, int group, Span span, Span rows) {
  if (operand.layout != Layout::kTiled) return {0, rows, span};
  return {first_tile(group, span.start), rows, {0, span.size}};
}

// Finds this CTA's tile. CTAs go down bands of rows, so that those in flight share operands in L2.
__device__ Tile locate(const Gemm& gemm, const Plan& plan) {
  const int band_start = blockIdx.x / (kBand * plan.col_tiles) * kBand;
  const int height = min(kBand, plan.row_tiles - band_start);
  const int in_band = blockIdx.x - band_start * plan.col_tiles;
  const int row_tile = band_start + in_band % height, col = in_band / height * kTileRows;
  const Span cols{col, min(gemm.b.rows - col, kTileRows)};
  if (gemm.grouping == Grouping::kM) {
    const Run run = find_run(gemm.bounds, row_tile);
    const Span ks{0, gemm.a.k};
    return {run.group, run.rows.start, {0, run.rows, ks}, {run.group, cols, ks}};
  }
  const int per_group = ceil_div(gemm.a.rows, kTileRows);
  const int group = row_tile / per_group, row = row_tile % per_group * kTileRows;
  const Span span = span_of(gemm.bounds, group), rows{row, min(gemm.a.rows - row, kTileRows)};
  return {group, group * gemm.a.rows + row, contracted_panel(gemm.a, group, span, rows),
          contracted_panel(gemm.b, group, span, cols)};
}

// Loads the 16 x 16 fragment at (row, k), as quarters: rows 0 and 8 at k = 0, then at k = 8.
__device__ uint4 load_piece(const Plane& plane, bool mn_major, int row, int k) {
  const int within = lane_index() % 8;
  row += lane_index() / 8 % 2 * 8;
  k += lane_index() / 16 * 8;
  const uint32_t address = shared_address(
      &plane[mn_major ? (k + within) * kMnMajorPitch + row : (row + within) * kKMajorPitch + k]);
  uint4 piece;
  if (mn_major) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
                 : "r"(address)
                 : "memory");
  }
  return piece;
}

__device__ void mma(float (&acc)[4], uint4 a, uint32_t b_near, uint32_t b_far) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_near), "r"(b_far));
}

__device__ int warp_row() { return threadIdx.x / 128 * kWarpRows; }
__device__ int warp_col() { return threadIdx.x / 32 % 4 * kWarpCols; }

__device__ void multiply(Accumulator& acc, const Gemm& gemm, const Plane& a, const Plane& b) {
  const bool a_mn_major = gemm.a.layout == Layout::kMnMajor;
  const bool b_mn_major = gemm.b.layout == Layout::kMnMajor;
#pragma unroll
  for (int k = 0; k < kStageK; k += 16) {
    const uint4 left = load_piece(b, b_mn_major, warp_col(), k);
    const uint4 right = load_piece(b, b_mn_major, warp_col() + 16, k);
#pragma unroll
    for (int down = 0; down < kWarpRows / 16; ++down) {
      const uint4 piece = load_piece(a, a_mn_major, warp_row() + 16 * down, k);
      mma(acc[down][0], piece, left.x, left.z);
      mma(acc[down][1], piece, left.y, left.w);
      mma(acc[down][2], piece, right.x, right.z);
      mma(acc[down][3], piece, right.y, right.w);
    }
  }
}

template <DType kOut>
__device__ void store(const Accumulator& acc, const Gemm& gemm, const Tile& tile) {
#pragma unroll
  for (int across = 0; across < kWarpCols / 8; ++across) {
    const int col = tile.b.rows.start + warp_col() + 8 * across + lane_index() % 4 * 2;
    if (col >= gemm.out_pitch) break;
    const float2 group_scales = pair_or(gemm.b.group_scale, tile.group, col, gemm.b.rows, 1.f);
    const float2 biases = pair_or(gemm.bias, tile.group, col, gemm.b.rows, 0.f);
#pragma unroll
    for (int eight = 0; eight < kWarpRows / 8; ++eight) {
      const int row = warp_row() + 8 * eight + lane_index() / 4;
      if (row >= tile.a.rows.size) break;
      const float group_scale =
          value_or(gemm.a.group_scale, tile.group, tile.a.rows.start + row, 1.f);
      const float* own = &acc[eight / 2][across][eight % 2 * 2];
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
  if (gemm.grouping == Grouping::kM && gemm.define_dead && blockIdx.x < kZeroingCtas) {
    fill_dead_rows(gemm.bounds, gemm.out, bytes_of(gemm.out_dtype, gemm.out_pitch), 0,
                   warp_among_ctas(kZeroingCtas));
  }
  const Tile tile = locate(gemm, plan);
  if (uniform(tile.a.rows.size) == 0) return;

  Feed a(gemm.a, tile.a, shared.a_landing), b(gemm.b, tile.b, shared.b_landing);
  Accumulator acc = {};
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
        multiply(acc, gemm, shared.a[i], shared.b[j]);
      }
    }
    __syncthreads();
  }
  with_plain_format(gemm.out_dtype, [&](auto type) { store<type.value>(acc, gemm, tile); });
  cp_async_wait_all();
}

}  // namespace

void launch_portable(const Gemm& gemm, cudaStream_t stream) {
  const Plan plan{gemm.grouping == Grouping::kM
                      ? gemm.bounds.tiles()
                      : gemm.bounds.groups * ceil_div(gemm.a.rows, kTileRows),
                  ceil_div(gemm.b.rows, kTileRows), planes_needed(gemm.a, gemm.full_precision),
                  planes_needed(gemm.b, gemm.full_precision)};
  launch<portable>(int64_t{plan.row_tiles} * plan.col_tiles, kThreads, sizeof(Shared), stream, gemm,
                   plan);
}

}  // namespace sgmm
