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

constexpr int kCounterWords = 4;  // keeps what follows aligned

inline int pitch_of(const BlockScales& scales) { return ceil_div(scales.rows, 4) * 4; }

// The size of an operand's transposed scales. Those of tiles are usually in order already.
inline int64_t transposed_words(const Operand& operand) {
  const BlockScales& scales = operand.scales;
  const bool in_order = scales.cols == 1 && pitch_of(scales) == scales.rows;
  if (!scales.present() || (in_order && !operand.gather.present())) return 0;
  return int64_t{operand.batch} * scales.cols * pitch_of(scales);
}

// The scratch of a GEMM whose block scales, if it has any, are made MN-major.
inline int64_t step_scale_words(const Gemm& gemm) {
  return kCounterWords + transposed_words(gemm.a) + transposed_words(gemm.b);
}

BothStepScales prepare_gemm(const Gemm& gemm, bool with_scales, cudaStream_t stream);

}  // namespace sgmm::sm90
