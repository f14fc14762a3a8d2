// The parts of a router's scores that the choice and the balance loss share.
#pragma once

#include <cfloat>

#include "routing/routing.h"

namespace sgmm {

// Below this, softplus(x) equals exp(x) in float32.
constexpr float kSoftplusTail = -20.f;

__device__ inline float softplus(float x) { return fmaxf(x, 0.f) + log1pf(expf(-fabsf(x))); }

// A softmax would make NaN of plus infinity.
__device__ inline float without_infinity(float logit) {
  return logit == INFINITY ? FLT_MAX : logit;
}

// The score's logarithm, up to a constant. A softmax of these normalizes with no underflow.
__device__ inline float log_score_of(float logit, Scoring scoring) {
  if (scoring == Scoring::kSoftmax) return logit;
  if (scoring == Scoring::kSigmoid) return -softplus(-logit);
  return (logit < kSoftplusTail ? logit : logf(softplus(logit))) / 2;
}

}  // namespace sgmm
