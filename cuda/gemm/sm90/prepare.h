// The small kernel that runs ahead of a GEMM. It zeroes the tile counter, and transposes block
// scales from [rows, steps] to [steps, rows], where a step is 128 of K.
//
// The FP8 mainloop can then fetch a step's scales with one bulk copy. Gathering them a word at a
// time inside the mainloop costs more than this pass. For MXFP4 weights it also runs survey.cuh.
#pragma once

#include "gemm/problem.h"

namespace sgmm::sm90 {

// Transposed scales, [batch, steps, pitch]. The pitch is a multiple of 16 bytes.
struct StepScales {
  const float* values;
  int steps, pitch;
};

struct BothStepScales {
  StepScales a, b;
};

constexpr int kCounterWords = 4;  // keeps what follows aligned

inline int pitch_of(const BlockScales& scales) { return ceil_div(scales.rows, 4) * 4; }

// The scratch for an operand's transposed scales. Scales of a single step, as a tiled operand has
// them, usually need no transposition. The mainloop takes none but float32 ones.
inline int64_t transposed_words(const Operand& operand) {
  const BlockScales& scales = operand.scales;
  const bool in_order = scales.cols == 1 && pitch_of(scales) == scales.rows;
  if (!scales.present() || scales.dtype != DType::kF32) return 0;
  if (in_order && !operand.gather.present()) return 0;
  return int64_t{operand.batch} * scales.cols * pitch_of(scales);
}

// The whole scratch of a GEMM that transposes its block scales.
inline int64_t step_scale_words(const Gemm& gemm) {
  return kCounterWords + transposed_words(gemm.a) + transposed_words(gemm.b);
}

BothStepScales prepare_gemm(const Gemm& gemm, bool with_scales, cudaStream_t stream);

}  // namespace sgmm::sm90
