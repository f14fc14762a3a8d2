// FP8 quantization with one scale for each row, in one read. A CTA holds a whole row in registers.
// In a dispatch it quantizes a token once, and writes it to each of the token's rows.
#include "quantize/encode.cuh"
#include "quantize/fusions.cuh"
#include "quantize/schedule.cuh"

namespace sgmm {
namespace {

constexpr int kVectors = 4, kWarpCols = 32 * 8 * kVectors, kMostWarps = 16;

// The rows that are read: the tokens of a dispatch, or else all from the first live row to the
// last.
__device__ Span source_rows(const Quantization& job) {
  if (job.source.scatter) return {0, job.source.gather.source_rows};
  if (!job.bounds.spans) return {0, job.bounds.groups * job.bounds.rows};
  return span_of_all_groups(job.bounds);
}

template <DType kType, bool kActivated>
__global__ void __launch_bounds__(32 * kMostWarps, kType == DType::kF32 ? 1 : 2)
    quantize_rows(const __grid_constant__ Quantization job) {
  // Rows take turns with the two arrays, so that one barrier for each row is enough.
  __shared__ float warp_maxima[2][kMostWarps];
  const Source& source = job.source;
  const Output& output = job.outputs[kRowwise];
  const Span rows = source_rows(job);
  const auto col = [](int vec) { return 8 * int(threadIdx.x + vec * blockDim.x); };
  int turn = 0;
  for (int64_t row = rows.start + int64_t{blockIdx.x}; row < rows.end(); row += gridDim.x) {
    Vec8<kType> values[kVectors];
    load_values<kActivated>(
        values, source, [&](int vec) { return col(vec) < job.cols; },
        [&](int vec) { return row * source.x_pitch + col(vec); });
    float own = 0.f;
#pragma unroll
    for (const auto& vec : values) own = max_nan(own, vec.amax());
    float amax = amax_in_warp(own);
    if (blockDim.x > 32) {
      turn ^= 1;
      if (lane_index() == 0) warp_maxima[turn][threadIdx.x / 32] = amax;
      __syncthreads();
      amax = amax_in_warp(lane_index() < blockDim.x / 32 ? warp_maxima[turn][lane_index()] : 0.f);
    }
    const Scale scale = amax_scale(amax, DType::kE4M3);
    uint2 codes[kVectors];
#pragma unroll
    for (int vec = 0; vec < kVectors; ++vec) codes[vec] = encode_vec8(values[vec], scale.inverse);

    const auto write = [&](int64_t to) {
      uint8_t* const data = static_cast<uint8_t*>(output.data) + to * output.pitch;
#pragma unroll
      for (int vec = 0; vec < kVectors; ++vec) {
        if (col(vec) < job.cols) *reinterpret_cast<uint2*>(data + col(vec)) = codes[vec];
      }
      if (threadIdx.x == 0) output.group_scale[to] = __uint_as_float(scale.bits);
    };
    if (kActivated || !source.scatter) {
      write(row);
      continue;
    }
#pragma unroll 4
    for (int choice = 0; choice < source.rows_per_token; ++choice) {
      const unsigned to = __ldg(source.scatter + row * source.rows_per_token + choice);
      if (to < job.bounds.rows) write(to);
    }
  }
}

}  // namespace

Quantization launch_amax_rows(Quantization job, cudaStream_t stream) {
  const Source& source = job.source;
  const Output& output = job.outputs[kRowwise];
  const int warps = ceil_div(job.cols, kWarpCols);
  // Unless the rows are gathered, a pass that also writes columns reads them for both.
  const bool stands_alone = source.gather.present() ? source.scatter && !source.router_weights
                                                    : !job.outputs[kColumnwise].data && !source.dy;
  if (!output.group_scale_per_row || output.element != DType::kE4M3 || !stands_alone ||
      warps > kMostWarps || job.zeroes_dead_rows())
    return job;
  const int64_t rows = source.scatter ? source.gather.source_rows : output.group_scale_count;
  with_plain_format(source.dtype, [&](auto type) {
    const auto launch_one = [&](auto activated) {
      launch<quantize_rows<type.value, activated.value>>(capped_grid(rows), 32 * warps, 0, stream,
                                                         job);
    };
    source.is_activated() ? launch_one(std::true_type()) : launch_one(std::false_type());
  });
  job.outputs[kRowwise] = {};
  return job;
}

}  // namespace sgmm
