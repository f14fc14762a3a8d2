// Any two operands, on the bfloat16 tensor cores that every GPU has from Ampere on.
#include "common/launch.h"
#include "gemm/epilogue.cuh"
#include "gemm/sm80/planes.cuh"

namespace sgmm {
namespace {

using namespace sm80;

// Eight warps, two down and four across, each with 4 x 4 instructions of 16 x 8.
constexpr int kWarpRows = 64, kWarpCols = 32;
constexpr int kBand = 8, kZeroingBlocks = 256;
using Sums = float[kWarpRows / 16][kWarpCols / 8][4];

struct Plan {
  int line_tiles, col_tiles;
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

__device__ Panel contracted_panel(const Operand& operand, int group, Span span, Span lines) {
  if (operand.layout != Layout::kTiled) return {0, lines, span};
  return {first_tile(group, span.start), lines, {0, span.size}};
}

// Blocks go down bands of rows, so that those in flight share operands in L2.
__device__ Tile locate(const Product& product, const Plan& plan) {
  const int band_start = blockIdx.x / (kBand * plan.col_tiles) * kBand;
  const int height = min(kBand, plan.line_tiles - band_start);
  const int in_band = blockIdx.x - band_start * plan.col_tiles;
  const int line_tile = band_start + in_band % height, col = in_band / height * kLines;
  const Span cols{col, min(product.b.rows - col, kLines)};
  if (product.ragged == Ragged::kRows) {
    const Run run = find_run(product.bounds, line_tile);
    const Span depths{0, product.a.depth};
    return {run.group, run.rows.start, {0, run.rows, depths}, {run.group, cols, depths}};
  }
  const int per_group = ceil_div(product.a.rows, kLines);
  const int group = line_tile / per_group, row = line_tile % per_group * kLines;
  const Span span = span_of(product.bounds, group), rows{row, min(product.a.rows - row, kLines)};
  return {group, group * product.a.rows + row, contracted_panel(product.a, group, span, rows),
          contracted_panel(product.b, group, span, cols)};
}

// The 16 x 16 piece at (line, depth), as quarters: lines 0 and 8 at depth 0, then at depth 8.
__device__ uint4 load_piece(const Plane& plane, bool k_first, int line, int depth) {
  const int within = lane_index() % 8;
  line += lane_index() / 8 % 2 * 8;
  depth += lane_index() / 16 * 8;
  const uint32_t address = shared_address(&plane[k_first ? (depth + within) * kDepthPitch + line
                                                         : (line + within) * kLinePitch + depth]);
  uint4 piece;
  if (k_first) {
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

__device__ void mma(float (&sums)[4], uint4 a, uint32_t b_near, uint32_t b_far) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_near), "r"(b_far));
}

__device__ int warp_row() { return threadIdx.x / 128 * kWarpRows; }
__device__ int warp_col() { return threadIdx.x / 32 % 4 * kWarpCols; }

__device__ void multiply(Sums& sums, const Product& product, const Plane& a, const Plane& b) {
  const bool a_k_first = product.a.layout == Layout::kKFirst;
  const bool b_k_first = product.b.layout == Layout::kKFirst;
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    const uint4 left = load_piece(b, b_k_first, warp_col(), depth);
    const uint4 right = load_piece(b, b_k_first, warp_col() + 16, depth);
#pragma unroll
    for (int down = 0; down < kWarpRows / 16; ++down) {
      const uint4 piece = load_piece(a, a_k_first, warp_row() + 16 * down, depth);
      mma(sums[down][0], piece, left.x, left.z);
      mma(sums[down][1], piece, left.y, left.w);
      mma(sums[down][2], piece, right.x, right.z);
      mma(sums[down][3], piece, right.y, right.w);
    }
  }
}

template <DType kOut>
__device__ void store(const Sums& sums, const Product& product, const Tile& tile) {
#pragma unroll
  for (int across = 0; across < kWarpCols / 8; ++across) {
    const int col = tile.b.lines.start + warp_col() + 8 * across + lane_index() % 4 * 2;
    if (col >= product.out_pitch) break;
    const float2 factors = pair_or(product.b.factor, tile.group, col, product.b.rows, 1.f);
    const float2 biases = pair_or(product.bias, tile.group, col, product.b.rows, 0.f);
#pragma unroll
    for (int eight = 0; eight < kWarpRows / 8; ++eight) {
      const int row = warp_row() + 8 * eight + lane_index() / 4;
      if (row >= tile.a.lines.size) break;
      const float factor = value_or(product.a.factor, tile.group, tile.a.lines.start + row, 1.f);
      const float* own = &sums[eight / 2][across][eight % 2 * 2];
      const float2 pair{fmaf(own[0] * factor, factors.x, biases.x),
                        fmaf(own[1] * factor, factors.y, biases.y)};
      const int64_t index = (int64_t{tile.out_row + row} * product.out_pitch + col) >> 1;
      store_pair<kOut>(product.out, index, pair);
    }
  }
}

extern __shared__ uint4 shared_memory[];

__global__ void __launch_bounds__(kThreads, 2)
    portable(const __grid_constant__ Product product, const Plan plan) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (product.ragged == Ragged::kRows && product.define_dead && blockIdx.x < kZeroingBlocks) {
    fill_dead_rows(product.bounds, product.out, bytes_of(product.out_dtype, product.out_pitch), 0,
                   warp_among_blocks(kZeroingBlocks));
  }
  const Tile tile = locate(product, plan);
  if (uniform(tile.a.lines.size) == 0) return;

  Feed a(product.a, tile.a, shared.a_landing), b(product.b, tile.b, shared.b_landing);
  Sums sums = {};
  a.fetch(0);
  b.fetch(0);
  for (int depth = 0; depth < tile.a.depths.size; depth += kDepth) {
    wait_for_copies();
    bool inexact = a.deposit(shared.a, plan.a_planes);
    a.fetch(depth + kDepth);
    inexact |= b.deposit(shared.b, plan.b_planes);
    b.fetch(depth + kDepth);
    // Power-of-two scales leave no remainder. Planes i and j add about 2^(-8 (i + j)) of the sum.
    const int orders = __syncthreads_or(inexact) ? (product.full_precision ? kMostPlanes : 2) : 1;
#pragma unroll 1
    for (int i = 0; i < min(plan.a_planes, orders); ++i) {
#pragma unroll 1
      for (int j = 0; j < min(plan.b_planes, orders - i); ++j) {
        multiply(sums, product, shared.a[i], shared.b[j]);
      }
    }
    __syncthreads();
  }
  with_result_type(product.out_dtype, [&](auto type) { store<type.value>(sums, product, tile); });
  wait_for_copies();
}

}  // namespace

void launch_portable(const Product& product, cudaStream_t stream) {
  const Plan plan{
      product.ragged == Ragged::kRows ? product.bounds.tiles()
                                      : product.bounds.groups * ceil_div(product.a.rows, kLines),
      ceil_div(product.b.rows, kLines), planes_needed(product.a, product.full_precision),
      planes_needed(product.b, product.full_precision)};
  launch<portable>(int64_t{plan.line_tiles} * plan.col_tiles, kThreads, sizeof(Shared), stream,
                   product, plan);
}

}  // namespace sgmm
