// The sizes of `hopper_transposed`, which the registry needs too.
#pragma once

#include "gemm/sm90/prepare.h"

namespace sgmm::sm90 {

constexpr int kTransposedCols = 256, kTransposedStageK = 128;

// How many neighbouring columns share a scale in the kernel. Larger blocks are repeated.
inline int cols_per_scale(const Operand& b) { return b.scales.block_rows == 16 ? 16 : 32; }

inline int64_t transposed_stages(const Operand& b) {
  return int64_t{b.batch} * ceil_div(b.rows, kTransposedCols) * ceil_div(b.k, kTransposedStageK);
}

// The tile counter, and the bfloat16 scales of every stage.
inline int64_t stage_scale_words(const Gemm& gemm) {
  const int each = kTransposedCols / cols_per_scale(gemm.b) * kTransposedStageK / 2;
  return kCounterWords + transposed_stages(gemm.b) * each;
}

}  // namespace sgmm::sm90
