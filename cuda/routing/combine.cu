// Adds up each token's rows. A warp takes some columns of one token, and reads no dead row.
#include "common/launch.h"
#include "common/vectors.cuh"
#include "pipeline/pdl.cuh"
#include "routing/routing.h"

namespace sgmm {
namespace {

constexpr int kWarps = 4;

// A lane takes `kEights` times eight columns.
template <DType kType, int kEights>
__global__ void __launch_bounds__(32 * kWarps) combine(const Combination job) {
  constexpr int kBatch = 8 / kEights / Eight<kType>::kChunks;  // rows in flight
  constexpr int kWarpCols = 256 * kEights;
  const unsigned pieces = ceil_div(job.cols, kWarpCols);
  const unsigned index = blockIdx.x * kWarps + threadIdx.x / 32, token = index / pieces;
  if (token >= job.tokens) return;
  const int first_col = index % pieces * kWarpCols + 8 * lane_index();
  float sums[kEights][8] = {};
  for (int first = 0; first < job.per_token; first += 32) {
    const int choice = token * job.per_token + first + lane_index();
    const bool exists = first + lane_index() < job.per_token;
    unsigned own_row = exists ? __ldg(job.row_of_choice + choice) : -1;
    float own_gate = 1.f;
    with_plain_format(job.gates_dtype, [&](auto type) {
      if (exists && job.gates) own_gate = read_number<type.value>(job.gates, choice);
    });
    if (job.experts) own_row = own_row < job.experts ? choice : -1;
    pdl_wait();
    for (unsigned live = __ballot_sync(kWholeWarp, own_row < job.row_count); live;) {
      Eight<kType> values[kBatch][kEights] = {};
      float gates[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i, live &= live - 1) {
        if (!live) break;
        const int64_t row = __shfl_sync(kWholeWarp, own_row, __ffs(live) - 1);
        gates[i] = __shfl_sync(kWholeWarp, own_gate, __ffs(live) - 1);
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight) {
          const int col = first_col + 256 * eight;
          if (col < job.cols) values[i][eight] = Eight<kType>::load(job.rows, row * job.cols + col);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int j = 0; j < 8 * kEights; ++j) {
          sums[j / 8][j % 8] = fmaf(values[i][j / 8][j % 8], gates[i], sums[j / 8][j % 8]);
        }
      }
    }
  }
  with_plain_format(job.out_dtype, [&](auto type) {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      const int col = first_col + 256 * eight;
      if (col < job.cols)
        Eight<type.value>::round(sums[eight]).store(job.out, int64_t{token} * job.cols + col);
    }
  });
}

template <int kEights, Start kStart>
void launch_as(const Combination& job, cudaStream_t stream) {
  const int64_t warps = int64_t{job.tokens} * ceil_div(job.cols, 256 * kEights);
  require(warps < (int64_t{1} << 31), "the combination has too many tokens");
  with_plain_format(job.dtype, [&](auto type) {
    launch<combine<type.value, kEights>, Target::kAnyGpu, kStart>(ceil_div(warps, kWarps),
                                                                  32 * kWarps, 0, stream, job);
  });
}

}  // namespace

// The few tokens that come with ids wait less with more of their rows in flight.
void launch_combine(const Combination& job, cudaStream_t stream) {
  (job.experts ? launch_as<1, Start::kEarly> : launch_as<2, Start::kAfterPrevious>)(job, stream);
}

}  // namespace sgmm
