// Gathered rows with one scale for each group. A token has several rows, so these kernels measure
// and read each token once, and not once for each row.
#pragma once

#include "quantize/encode.cuh"
#include "quantize/fusions.cuh"
#include "quantize/items.cuh"

namespace sgmm {

constexpr int kTokenWarps = kQuantizeThreads / 32;

// A warp finds the amax of one token.
template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads)
    measure_tokens(const __grid_constant__ Quantization job) {
  const int64_t token = int64_t{blockIdx.x} * kTokenWarps + threadIdx.x / 32;
  if (token >= job.source.gather.source_rows) return;
  float amax = 0.f;
#pragma unroll 4
  for (int col = 8 * lane_index(); col < job.cols; col += 8 * 32)
    amax = max_nan(amax, Vec8<kType>::load(job.source.x, token * job.source.x_pitch + col).amax());
  amax = amax_in_warp(amax);
  if (lane_index() == 0) job.token_amax[token] = amax;
}

// A warp adds the amax values of one tile's tokens to that of its group.
static __global__ void __launch_bounds__(kQuantizeThreads)
    measure_groups(const __grid_constant__ Quantization job) {
  const int tile = blockIdx.x * kTokenWarps + threadIdx.x / 32;
  const auto [group, rows] = find_row_tile(job.bounds, tile);
  float amax = 0.f;
#pragma unroll
  for (int first = 0; first < kTile; first += 32) {
    const int row = first + lane_index();
    const unsigned token = row < rows.size ? job.source.gather.rows[rows.start + row] : -1;
    if (token < job.source.gather.source_rows) amax = max_nan(amax, job.token_amax[token]);
  }
  amax = amax_in_warp(amax);
  if (lane_index() > 0 || rows.size == 0) return;
  for (const Output& output : job.outputs) {
    if (output.data) atomic_max(output.amax + group, amax);
  }
}

// The last group that starts at or before `row`.
__device__ inline int group_of_row(const Bounds& bounds, int row) {
  int group = 0;
  for (int range = bounds.groups; range > 1; range -= range / 2) {
    if (span_of(bounds, group + range / 2).start <= row) group += range / 2;
  }
  return group;
}

constexpr int kScatteredVectors = 2, kScatteredCols = 32 * 8 * kScatteredVectors;

// A warp reads some columns of one token, and writes them to each of the token's rows, with the
// scale of that row's group. Each lane finds the scale for one of the rows.
template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads)
    scatter_tokens(const __grid_constant__ Quantization job) {
  const Source& source = job.source;
  const Output& output = job.outputs[kRowwise];
  const int64_t thread = int64_t{blockIdx.x} * kQuantizeThreads + threadIdx.x;
  for (int64_t group = thread; group < job.bounds.groups;
       group += int64_t{gridDim.x} * kQuantizeThreads) {
    output.group_scale[group] =
        __uint_as_float(amax_scale(output.amax[group], output.element).bits);
  }
  const unsigned warp = thread / 32, warps_per_token = ceil_div(job.cols, kScatteredCols);
  const int64_t token = warp / warps_per_token;
  if (token >= source.gather.source_rows) return;
  const auto col = [&](int vec) {
    return int(warp % warps_per_token) * kScatteredCols + 8 * (32 * vec + lane_index());
  };
  Vec8<kType> values[kScatteredVectors];
  load_values<false>(
      values, source, [&](int vec) { return col(vec) < job.cols; },
      [&](int vec) { return token * source.x_pitch + col(vec); });
  for (int first = 0; first < source.rows_per_token; first += 32) {
    const int choice = first + lane_index();
    const unsigned own_row = choice < source.rows_per_token
                                 ? source.scatter[token * source.rows_per_token + choice]
                                 : -1;
    const float own_inverse =
        amax_scale(__ldg(output.amax + group_of_row(job.bounds, own_row)), output.element).inverse;
    for (unsigned live = __ballot_sync(kWholeWarp, own_row < job.bounds.rows); live;
         live &= live - 1) {
      const int64_t row = __shfl_sync(kWholeWarp, own_row, __ffs(live) - 1);
      const float inverse = __shfl_sync(kWholeWarp, own_inverse, __ffs(live) - 1);
      uint8_t* const data = static_cast<uint8_t*>(output.data) + row * output.pitch;
      with_fp8_format(output.element, [&](auto element) {
#pragma unroll
        for (int vec = 0; vec < kScatteredVectors; ++vec) {
          if (col(vec) >= job.cols) break;
          *reinterpret_cast<uint2*>(data + col(vec)) =
              encode_vec8<element.value>(values[vec], inverse);
        }
      });
    }
  }
}

}  // namespace sgmm
