// The arithmetic of a `HiddenGradient`.
#pragma once

#include "common/activations.cuh"
#include "common/vectors.cuh"
#include "quantize/quantize.h"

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

}  // namespace sgmm
