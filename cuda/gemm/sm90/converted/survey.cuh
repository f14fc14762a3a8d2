// Finds the passes of each panel of MXFP4 weights. One CTA reads all the scales of one panel.
#pragma once

#include "common/groups.cuh"
#include "gemm/sm90/converted/mxfp4_passes.h"

namespace sgmm::sm90 {

// The scales of a panel, which are contiguous.
struct Panel {
  const uint8_t* scales;
  int64_t blocks;
};

__device__ inline Panel panel_at(const Gemm& gemm, int group, int index) {
  const int half = index / panels_per_half(gemm), col = index % panels_per_half(gemm) * kPanelCols;
  const int64_t blocks_per_col = gemm.b.scales.cols;
  const int64_t first_col = int64_t{group} * gemm.b.rows + half * gemm.tiled_cols() + col;
  return {static_cast<const uint8_t*>(gemm.b.scales.values) + first_col * blocks_per_col,
          min(gemm.tiled_cols() - col, kPanelCols) * blocks_per_col};
}

// Whether all 32 elements of a block are zero. `block` counts the blocks of all groups.
__device__ inline bool is_zero(const Gemm& gemm, int64_t block) {
  const void* data = gemm.b.data;
  if (gemm.halves == Halves::kBAlongN) {
    const int64_t per_half = int64_t{gemm.b.rows / 2} * gemm.b.scales.cols, half = block / per_half;
    data = half % 2 ? gemm.second_half : data;
    block = half / 2 * per_half + block % per_half;
  }
  const uint4 codes = static_cast<const uint4*>(data)[block];
  return ((codes.x | codes.y | codes.z | codes.w) & 0x77777777u) == 0;
}

// The largest `value` of the CTA, in every thread. `slot` must hold zero, and is used once.
__device__ inline unsigned max_in_cta(unsigned value, unsigned& slot) {
  value = __reduce_max_sync(kWholeWarp, value);
  if (lane_index() == 0) atomicMax(&slot, value);
  __syncthreads();
  return slot;
}

// Finds the passes of the panel with this `index` among those of all groups. A whole CTA of
// `kThreads` calls it, once.
template <int kThreads>
__device__ void survey_panel(const Gemm& gemm, int index, Passes& result) {
  __shared__ unsigned maxima[3], mask;
  if (threadIdx.x == 0) maxima[0] = maxima[1] = maxima[2] = mask = 0;
  __syncthreads();
  const int group = index / panels_per_group(gemm);
  if (span_of(gemm.bounds, group).size == 0) return;
  const auto [scales, blocks] = panel_at(gemm, group, index % panels_per_group(gemm));

  // The range of the bytes, as two 16-bit lanes. Whole vectors are read where they are aligned.
  unsigned largest = 0, smallest = 0x00ff00ff;
  const auto include = [&](unsigned word) {
    const unsigned even = word & 0x00ff00ff, odd = word >> 8 & 0x00ff00ff;
    largest = __vimax3_u16x2(largest, even, odd);
    smallest = __vimin3_u16x2(smallest, even, odd);
  };
  const int64_t head = min(int64_t(-reinterpret_cast<uintptr_t>(scales) % 16), blocks);
  const int64_t vectors = (blocks - head) / 16, tail = head + 16 * vectors;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < vectors; i += kThreads) {
    const uint4 vector = __ldg(reinterpret_cast<const uint4*>(scales + head) + i);
    include(vector.x), include(vector.y), include(vector.z), include(vector.w);
  }
  if (threadIdx.x < head) include(scales[threadIdx.x] * 0x01010101u);
  if (tail + threadIdx.x < blocks) include(scales[tail + threadIdx.x] * 0x01010101u);
  largest = max_in_cta(max(largest & 0xffff, largest >> 16), maxima[0]);
  smallest = 255 - max_in_cta(255 - min(smallest & 0xffff, smallest >> 16), maxima[1]);
  if (largest != kNanScale && largest - smallest < kBinadesPerPass) {
    if (threadIdx.x == 0) result = {largest, 1};
    return;
  }

  // Quantizers give a block of zeros any scale, which need not cost a pass.
  const int64_t first = scales - static_cast<const uint8_t*>(gemm.b.scales.values);
  largest = 0;
  for (int64_t i = threadIdx.x; i < blocks; i += kThreads) {
    const unsigned scale = scales[i];
    if (scale > largest && scale != kNanScale && !is_zero(gemm, first + i)) largest = scale;
  }
  largest = max_in_cta(largest, maxima[2]);
  unsigned own_mask = 1;
  for (int64_t i = threadIdx.x; i < blocks; i += kThreads) {
    const unsigned scale = scales[i];
    if (scale == kNanScale) own_mask |= 1 << kNanPass;
    if (scale > largest) continue;
    const unsigned bit = 1 << (largest - scale) / kBinadesPerPass;
    if (!(own_mask & bit) && !is_zero(gemm, first + i)) own_mask |= bit;
  }
  atomicOr(&mask, own_mask);
  __syncthreads();
  if (threadIdx.x == 0) result = {largest, mask};
}

}  // namespace sgmm::sm90
