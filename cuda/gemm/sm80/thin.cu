// The thin GEMM: FP8 rows times a bfloat16 operand of at most `kThinRows` columns, such as an
// adapter's factor. Its time goes into reading the wide operand, which therefore passes from global
// memory straight to the registers of the warp that multiplies it.
//
// The wide operand is K-major in both groupings, so one loop serves both:
//              a CTA's 128 wide rows     a step of K            the thin operand
//   M-grouped  sorted rows of one group  128 of their columns   the group's [k, rank]
//   K-grouped  columns of the tokens     one tile of the group  the group's rows of [rows, rank]
#include "common/groups.cuh"
#include "common/launch.h"
#include "gemm/epilogue.cuh"
#include "gemm/sm80/mma.cuh"
#include "pipeline/pdl.cuh"

namespace sgmm {
namespace {

using enum DType;

constexpr int kWarpRows = 16, kWarps = kTile / kWarpRows, kThreads = 32 * kWarps, kStepK = kTile;

// The part of the GEMM that one CTA computes.
struct Work {
  int group;
  Span rows;  // of the wide operand
  int k;
  int64_t first_row;   // of the wide operand at the first step, counted through all its tiles
  int64_t first_thin;  // the thin operand's row at the first step
};

__device__ Work find_work(const Gemm& gemm, const Operand& wide) {
  if (gemm.grouping == Grouping::kM) {
    const auto [group, rows] = find_row_tile(gemm.bounds, blockIdx.x);
    return {group, rows, wide.k, rows.start, int64_t{group} * wide.k};
  }
  const int row_tiles = ceil_div(wide.rows, kTile), group = blockIdx.x / row_tiles;
  const int row = blockIdx.x % row_tiles * kTile;
  const Span span = span_of(gemm.bounds, group);
  return {group,
          {row, min(wide.rows - row, kTile)},
          span.size,
          int64_t{first_tile(group, span.start)} * wide.rows + row,
          span.start};
}

// A lane's part of one step of the wide operand. Lane 4g + t has its warp's rows g and g + 8, and
// in them bytes 16t to 16t + 15 of each 64-byte half of the step.
template <DType kElement, DType kScale>
struct WideStep {
  uint4 codes[2][2] = {};  // by row, and by half
  uint32_t scales[2][2] = {};

  __device__ WideStep(const Operand& wide, const Work& work, int step) {
    const bool is_tiled = wide.layout == Layout::kTiled;
    const int lane = lane_index(), col = is_tiled ? 0 : step * kStepK;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own_row = threadIdx.x / 32 * kWarpRows + lane / 4 + 8 * i;
      const int64_t row = work.first_row + own_row + (is_tiled ? int64_t{step} * wide.rows : 0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = 64 * half + 16 * (lane % 4);
        if (own_row >= work.rows.size || step * kStepK >= work.k) continue;
        const auto* row_scales = static_cast<const Unsigned<bits_of(kScale)>*>(wide.scales.values) +
                                 row * wide.scales.cols;
        if (kScale == kF32 && half == 0 && wide.scales.present())
          scales[i][0] = __ldg(row_scales + col / kStepK);
        if (step * kStepK + offset >= work.k) continue;
        codes[i][half] = __ldcs(reinterpret_cast<const uint4*>(
            static_cast<const uint8_t*>(wide.data) + row * wide.k + col + offset));
        if (kScale == kE8M0) scales[i][half] = __ldg(row_scales + (col + offset) / 32);
      }
    }
  }

  // The fragment for mma number `index` of the step's eight, which takes one word of each row.
  __device__ uint4 fragment(int index) const {
    const auto pair = [&](int i, int shift) {
      const uint4& vector = codes[i][index / 4];
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
      const uint32_t values = truncate_pair(upcast_pair<kElement>(words[index % 4] >> shift));
      if constexpr (kScale == kF32) return values;
      const float scale = upcast_e8m0(scales[i][index / 4]);
      return multiply_pairs(values, truncate_pair({scale, scale}));
    };
    return {pair(0, 0), pair(1, 0), pair(0, 16), pair(1, 16)};
  }

  // What multiplies the step's sums in row `i`.
  __device__ float factor(const Operand& wide, int i) const {
    return kScale == kF32 && wide.scales.present() ? __uint_as_float(scales[i][0]) : 1.f;
  }
};

// One step of the thin operand in shared memory. Its rows lie in the order in which the lanes'
// fragments have them: within each half, element 16t + 2j + e goes to row 8j + 2t + e. The padding
// avoids bank conflicts.
template <int kRank>
struct alignas(16) ThinStep {
  uint16_t rows[kStepK][kRank + 8];

  __device__ void load(const Operand& thin, const Work& work, int step) {
    constexpr int kChunks = kRank / 8;
#pragma unroll
    for (int first = 0; first < kStepK * kChunks; first += kThreads) {
      const int k = (first + threadIdx.x) / kChunks, col = threadIdx.x % kChunks * 8;
      const bool exists = step * kStepK + k < work.k && col < thin.rows;
      const int64_t index = exists ? (work.first_thin + step * kStepK + k) * thin.rows + col : 0;
      cp_async_16(&rows[(k & 65) + (k & 14) * 4 + (k & 48) / 8][col],
                  static_cast<const uint16_t*>(thin.data) + index, exists);
    }
  }

  // The fragments for mma number `index` of columns `col` to `col + 15`.
  __device__ uint4 fragments(int index, int col) const {
    return ldmatrix<true>(&rows[16 * index + lane_index() % 16][col + lane_index() / 16 * 8]);
  }
};

template <int kTiles>
__device__ void store(const float (&acc)[kTiles][4], const Gemm& gemm, const Work& work,
                      bool wide_is_b) {
  const int64_t first_row = gemm.grouping == Grouping::kM ? 0 : int64_t{work.group} * gemm.a.rows;
  with_plain_format(gemm.out_dtype, [&](auto type) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int own_row = threadIdx.x / 32 * kWarpRows + lane_index() / 4 + i / 2 % 2 * 8;
      const int of_wide = work.rows.start + own_row;
      const int of_thin = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      const int row = wide_is_b ? of_thin : of_wide, col = wide_is_b ? of_wide : of_thin;
      if (own_row >= work.rows.size || row >= gemm.a.rows || col >= gemm.b.rows) continue;
      const float scale = value_or(gemm.a.group_scale, work.group, row, 1.f) *
                          value_or(gemm.b.group_scale, work.group, col, 1.f);
      float value[] = {acc[i / 4][i % 4] * scale + value_or(gemm.bias, work.group, col, 0.f)};
      store_result<Vec1<type.value>>(gemm.out, (first_row + row) * gemm.out_pitch + col, value,
                                     gemm.accumulate);
    }
  });
}

template <DType kElement, DType kScale, int kRank>
__global__ void __launch_bounds__(kThreads, kRank == 16   ? 3
                                            : kRank == 32 ? 2
                                                          : 1)
    thin_gemm(const __grid_constant__ Gemm gemm, const __grid_constant__ Operand wide,
              const __grid_constant__ Operand thin) {
  __shared__ ThinStep<kRank> thin_steps[2];
  pdl_wait();
  if (gemm.grouping == Grouping::kM && gemm.zero_padding) {
    fill_dead_rows(gemm.bounds, gemm.out, bytes_of(gemm.out_dtype, gemm.out_pitch), 0,
                   warp_among_ctas(gridDim.x));
  }
  const Work work = find_work(gemm, wide);
  if (work.rows.size == 0) return;

  float acc[kRank / 8][4] = {};
  WideStep<kElement, kScale> next(wide, work, 0);
  thin_steps[0].load(thin, work, 0);
#pragma unroll 1
  for (int step = 0; step * kStepK < work.k; ++step) {
    const WideStep<kElement, kScale> current = next;
    cp_async_wait_all();
    __syncthreads();
    next = {wide, work, step + 1};
    thin_steps[(step + 1) % 2].load(thin, work, step + 1);
    float partial[kRank / 8][4] = {};
#pragma unroll
    for (int index = 0; index < kStepK / 16; ++index) {
      const uint4 a = current.fragment(index);
#pragma unroll
      for (int tile = 0; tile < kRank / 8; tile += 2) {
        const uint4 b = thin_steps[step % 2].fragments(index, 8 * tile);
        sm80::mma<kBF16>(partial[tile], a, b.x, b.y);
        sm80::mma<kBF16>(partial[tile + 1], a, b.z, b.w);
      }
    }
#pragma unroll
    for (int i = 0; i < kRank / 2; ++i) {
      acc[i / 4][i % 4] += partial[i / 4][i % 4] * current.factor(wide, i / 2 % 2);
    }
  }
  cp_async_wait_all();
  store(acc, gemm, work, gemm.a.dtype == kBF16);
}

template <DType kElement, DType kScale>
void launch_format(const Gemm& gemm, const Operand& wide, const Operand& thin,
                   cudaStream_t stream) {
  const int64_t ctas = gemm.grouping == Grouping::kM
                           ? gemm.bounds.tiles()
                           : int64_t{gemm.bounds.groups} * ceil_div(wide.rows, kTile);
  const auto launch_rank = [&]<int kRank>() {
    launch<thin_gemm<kElement, kScale, kRank>, Target::kAnyGpu, Start::kEarly>(
        ctas, kThreads, 0, stream, gemm, wide, thin);
  };
  if (thin.rows <= 16) return launch_rank.template operator()<16>();
  if (thin.rows <= 32) return launch_rank.template operator()<32>();
  launch_rank.template operator()<kThinRows>();
}

}  // namespace

void launch_mma_thin(const Gemm& gemm, cudaStream_t stream) {
  const bool wide_is_b = gemm.a.dtype == kBF16;
  const Operand &wide = wide_is_b ? gemm.b : gemm.a, &thin = wide_is_b ? gemm.a : gemm.b;
  if (wide.dtype == kE5M2) return launch_format<kE5M2, kF32>(gemm, wide, thin, stream);
  if (wide.scales.present() && wide.scales.dtype == kE8M0)
    return launch_format<kE4M3, kE8M0>(gemm, wide, thin, stream);
  launch_format<kE4M3, kF32>(gemm, wide, thin, stream);
}

}  // namespace sgmm
