// Adds up each token's rows. A warp takes some columns of one token, and reads no dead row.
#include "common/launch.h"
#include "common/vectors.cuh"
#include "pipeline/pdl.cuh"
#include "routing/routing.h"

namespace sgmm {
namespace {

constexpr int kWarps = 4;

// Each lane adds up `kVectors` vectors of eight columns. It also reads the row and the router
// weight of one of the token's choices, and shares them with the warp by shuffles.
template <DType kType, int kVectors>
__global__ void __launch_bounds__(32 * kWarps) combine(const Combination job) {
  constexpr int kRowsInFlight = 8 / kVectors / Vec8<kType>::kChunks;
  constexpr int kWarpCols = 256 * kVectors;
  const unsigned warps_per_token = ceil_div(job.cols, kWarpCols);
  const unsigned index = blockIdx.x * kWarps + threadIdx.x / 32, token = index / warps_per_token;
  if (token >= job.tokens) return;
  const int first_col = index % warps_per_token * kWarpCols + 8 * lane_index();
  float acc[kVectors][8] = {};
  for (int first = 0; first < job.per_token; first += 32) {
    const int choice = token * job.per_token + first + lane_index();
    const bool exists = first + lane_index() < job.per_token;
    unsigned own_row = exists ? __ldg(job.row_of_choice + choice) : -1;
    float own_router_weight = 1.f;
    with_plain_format(job.router_weights_dtype, [&](auto type) {
      if (exists && job.router_weights)
        own_router_weight = read_number<type.value>(job.router_weights, choice);
    });
    if (job.experts) own_row = own_row < job.experts ? choice : -1;
    pdl_wait();
    for (unsigned live = __ballot_sync(kWholeWarp, own_row < job.row_count); live;) {
      Vec8<kType> values[kRowsInFlight][kVectors] = {};
      float router_weights[kRowsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i, live &= live - 1) {
        if (!live) break;
        const int64_t row = __shfl_sync(kWholeWarp, own_row, __ffs(live) - 1);
        router_weights[i] = __shfl_sync(kWholeWarp, own_router_weight, __ffs(live) - 1);
#pragma unroll
        for (int vec = 0; vec < kVectors; ++vec) {
          const int col = first_col + 256 * vec;
          if (col < job.cols) values[i][vec] = Vec8<kType>::load(job.rows, row * job.cols + col);
        }
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
#pragma unroll
        for (int j = 0; j < 8 * kVectors; ++j) {
          acc[j / 8][j % 8] = fmaf(values[i][j / 8][j % 8], router_weights[i], acc[j / 8][j % 8]);
        }
      }
    }
  }
  with_plain_format(job.out_dtype, [&](auto type) {
#pragma unroll
    for (int vec = 0; vec < kVectors; ++vec) {
      const int col = first_col + 256 * vec;
      if (col < job.cols)
        Vec8<type.value>::round(acc[vec]).store(job.out, int64_t{token} * job.cols + col);
    }
  });
}

template <int kVectors, Start kStart>
void launch_as(const Combination& job, cudaStream_t stream) {
  const int64_t warps = int64_t{job.tokens} * ceil_div(job.cols, 256 * kVectors);
  require(warps < (int64_t{1} << 31), "the combination has too many tokens");
  with_plain_format(job.dtype, [&](auto type) {
    launch<combine<type.value, kVectors>, Target::kAnyGpu, kStart>(ceil_div(warps, kWarps),
                                                                   32 * kWarps, 0, stream, job);
  });
}

}  // namespace

// A chained call has few tokens, where latency matters. Fewer columns for each lane then leave
// registers for more rows in flight.
void launch_combine(const Combination& job, cudaStream_t stream) {
  (job.chained ? launch_as<1, Start::kEarly> : launch_as<2, Start::kAfterPrevious>)(job, stream);
}

}  // namespace sgmm
