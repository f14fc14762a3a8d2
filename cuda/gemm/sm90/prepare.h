// The small kernel that runs ahead of a product. It zeroes the tile counter, and puts block scales
// in the order that the FP8 main loop takes them: step by step, in aligned runs.
//
// Stored scales run along the contraction instead. Gathering them a word at a time inside the main
// loop costs more than a pass that turns them beforehand.
#pragma once

#include "gemm/problem.h"

namespace sgmm::sm90 {

// [members, steps, pitch], where the pitch is a multiple of 16 bytes.
struct StepScales {
  const float* values;
  int steps, pitch;
};

struct BothStepScales {
  StepScales a, b;
};

BothStepScales prepare_product(const Product& product, bool with_scales, cudaStream_t stream);

}  // namespace sgmm::sm90
