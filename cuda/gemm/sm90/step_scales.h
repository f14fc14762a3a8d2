// Block scales in the order that the FP8 main loop takes them: step by step, in aligned runs.
//
// Stored scales run along the contraction instead. Gathering them a word at a time inside the main
// loop costs more than a pass that turns them beforehand.
#pragma once

#include "gemm/product.h"

namespace sgmm::sm90 {

// [members, steps, pitch], where the pitch is a multiple of 16 bytes.
struct StepScales {
  const float* values;
  int steps, pitch;
};

struct BothStepScales {
  StepScales a, b;
};

// Zeroes the tile counter and, if asked, arranges the scales, in one launch. The next kernel may
// start early, and must wait for this one only before it uses either.
BothStepScales prepare_product(const Product& product, bool with_scales, cudaStream_t stream);

}  // namespace sgmm::sm90
