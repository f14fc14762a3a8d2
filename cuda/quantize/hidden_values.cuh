// The parts of a `HiddenGradient` that its own kernel and the GEMM's dact epilogue share.
#pragma once

#include "common/activations.cuh"
#include "quantize/columns.cuh"

namespace sgmm {

// Computes the three values for eight columns of a row. Returns those columns' share of the router
// weight's gradient, which is the dot product of h and dh.
template <DType kType, DType kGradientType, class Function>
__device__ float differentiate(Function function, bool gated, const Vec8<kType>& x,
                               const Vec8<kType>& up, const Vec8<kGradientType>& dh,
                               float router_weight, float hidden_weight,
                               float (&values)[HiddenGradient::kValues][8]) {
  using enum HiddenGradient::Value;
  float dot = 0.f;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const ValueAndSlope gate = function(x[j]);
    const ValueAndSlope up_factor = gated ? clip_up(function, up[j]) : ValueAndSlope{1.f, 0.f};
    const float hidden = gate.value * up_factor.value, weighted_dh = dh[j] * router_weight;
    dot = fmaf(hidden, dh[j], dot);
    values[kGateGradient][j] = gate.slope * up_factor.value * weighted_dh;
    values[kUpGradient][j] = gate.value * up_factor.slope * weighted_dh;
    values[kHidden][j] = hidden * hidden_weight;
  }
  return dot;
}

// The amax of this thread's block of the gate's gradient and of up's, each with any sign. The whole
// warp must call it.
template <int kBlock, DType kType, int kVectors>
__device__ Vec2<kType> amax_of_halves(
    const Vec8<kType> (&values)[HiddenGradient::kValues][kVectors]) {
  float amax[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    amax[half] = values[half][0].amax();
    if constexpr (kVectors == 2) amax[half] = max_nan(amax[half], values[half][1].amax());
  }
  return largest_in_lanes<kBlock / (8 * kVectors)>(Vec2<kType>::round(amax));
}

// Quantizes this thread's part of one row of both halves' gradients, and stores it if the row
// `exists`. The whole warp must call it. A thread has 8 * `kVectors` columns, which go to index
// `element`, and one lane of each block `stores_scale`.
template <int kBlock, DType kType, int kVectors>
__device__ void write_rowwise(const Vec8<kType> (&values)[HiddenGradient::kValues][kVectors],
                              const HiddenGradient& job, bool exists, uint64_t element,
                              uint64_t scale_index, bool stores_scale) {
  const auto largest = amax_of_halves<kBlock>(values);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const LocalOutput& output = job.results[half].rowwise;
    if (!exists || !output.data) return;
    const LocalScale<kBlock> local(fabsf(largest[half]));
    struct alignas(8 * kVectors) Codes {
      uint2 vectors[kVectors];
    } codes;
#pragma unroll
    for (int vec = 0; vec < kVectors; ++vec) {
      const auto four = [&](int first) {
        return encode_four([&](int i) {
          return times_power_of_two(values[half][vec].pair_at(first + i / 2), i % 2,
                                    local.scale.inverse);
        });
      };
      codes.vectors[vec] = {four(0), four(2)};
    }
    *reinterpret_cast<Codes*>(output.data + element) = codes;
    if (stores_scale) local.store(output, scale_index);
  }
}

}  // namespace sgmm
