// The small kernel that runs ahead of a GEMM. It zeroes the tile counter, and makes block scales
// MN-major, as the FP8 mainloop takes them: one aligned run for each step along K.
//
// Stored scales are K-major. Gathering them a word at a time inside the mainloop costs more than a
// pass that transposes them beforehand.
#pragma once

#include "gemm/problem.h"

namespace sgmm::sm90 {

// [batch, steps, pitch], where the pitch is a multiple of 16 bytes.
struct StepScales {
  const float* values;
  int steps, pitch;
};

struct BothStepScales {
  StepScales a, b;
};

// The scratch of a GEMM whose block scales, if it has any, are made MN-major.
int64_t step_scale_words(const Gemm& gemm);

BothStepScales prepare_gemm(const Gemm& gemm, bool with_scales, cudaStream_t stream);

}  // namespace sgmm::sm90
