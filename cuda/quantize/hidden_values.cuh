// The arithmetic of a `HiddenGradient`.
#pragma once

#include "common/activations.cuh"
#include "quantize/columns.cuh"

namespace sgmm {

// Computes the three values of eight columns, and returns their share of the gate's gradient.
template <DType kType, DType kGradientType, class Function>
__device__ float differentiate(Function function, bool gated, const Eight<kType>& x,
                               const Eight<kType>& up, const Eight<kGradientType>& dh, float gate,
                               float hidden_gate, float (&values)[HiddenGradient::kValues][8]) {
  using enum HiddenGradient::Value;
  float dot = 0.f;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const Point first = function(x[j]);
    const Point second = gated ? clip_up(function, up[j]) : Point{1.f, 0.f};
    const float hidden = first.value * second.value, gated_dh = dh[j] * gate;
    dot = fmaf(hidden, dh[j], dot);
    values[kOfGateHalf][j] = first.slope * second.value * gated_dh;
    values[kOfUpHalf][j] = first.value * second.slope * gated_dh;
    values[kHidden][j] = hidden * hidden_gate;
  }
  return dot;
}

// Quantizes this thread's part of one row of the gate half's and the up half's gradients, and
// stores it if the row `exists`. The whole warp must call it. A thread has `kEights` times eight
// columns from `element` on, and one lane of each block `stores_scale`.
template <int kBlock, DType kType, int kEights>
__device__ void write_rowwise(const Eight<kType> (&values)[HiddenGradient::kValues][kEights],
                              const HiddenGradient& job, bool exists, uint64_t element,
                              uint64_t scale_index, bool stores_scale) {
  float amax[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    amax[half] = values[half][0].amax();
    if constexpr (kEights == 2) amax[half] = larger(amax[half], values[half][1].amax());
  }
  const auto largest = largest_in_lanes<kBlock / (8 * kEights)>(Two<kType>::round(amax));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const LocalOutput& output = job.sinks[half].rowwise;
    if (!exists || !output.data) return;
    const LocalScale<kBlock> local(fabsf(largest[half]));
    struct alignas(8 * kEights) Codes {
      uint2 eights[kEights];
    } codes;
#pragma unroll
    for (int i = 0; i < kEights; ++i)
      codes.eights[i] = encode_eight(values[half][i], local.scale.inverse);
    *reinterpret_cast<Codes*>(output.data + element) = codes;
    if (stores_scale) local.store(output, scale_index);
  }
}

}  // namespace sgmm
