// The indices by which a GEMM gathers its tokens.
#pragma once

#include "common/groups.cuh"

namespace sgmm::sm90 {

// Prefetches the indices of the first thousand `rows`, ahead of their tile. Otherwise the gathering
// warps would begin each tile with a wait for memory. A whole warp calls it.
__device__ inline void prefetch_indices(const Gather& gather, Span rows) {
  constexpr int kPerLine = 32;
  const int first = fresh_lane_index() * kPerLine;
  if (rows.size == 0 || first >= rows.size + kPerLine) return;
  asm volatile(
      "prefetch.global.L1 [%0];" ::"l"(gather.rows + rows.start + min(first, rows.size - 1)));
}

}  // namespace sgmm::sm90
