// Which tiles of a ragged matrix a quantizer's CTAs take.
#pragma once

#include <algorithm>

#include "common/groups.cuh"
#include "common/launch.h"

namespace sgmm {

// A cap on the grid keeps a mostly dead buffer from launching idle CTAs.
inline int64_t capped_grid(int64_t items) {
  constexpr int kCtasPerSm = 64;
  return std::min<int64_t>(items, kCtasPerSm * device_attribute(cudaDevAttrMultiProcessorCount));
}

// The tiles between a buffer's dead head and its dead tail.
__device__ inline Span live_tiles(const Bounds& bounds) {
  const int last = bounds.groups - 1, first = first_tile(0, span_of(bounds, 0).start);
  return {first, max(first_tile(last, span_of(bounds, last).end()) + 1 - first, 0)};
}

// This CTA's run of `count` items. Runs keep the items in flight close together.
__device__ inline Span own_run(unsigned count) {
  const unsigned each = ceil_div(count, gridDim.x), start = min(blockIdx.x * each, count);
  return {int(start), int(min(each, count - start))};
}

// The tile and the strip of 128 columns of item `index` of a gathered matrix. Items go down one
// panel of strips after another, so that the panel's part of the source stays in L2.
__device__ inline int2 gathered_item(unsigned index, unsigned tiles, unsigned strips,
                                     int source_rows, DType dtype) {
  constexpr int kPanelBytes = 2 << 20;
  const unsigned fitting = kPanelBytes / int(bytes_of(dtype, kTile)) / source_rows;
  const unsigned panel = min(max(fitting, 1u), strips);
  const unsigned first_strip = index / (tiles * panel) * panel;
  const unsigned width = min(panel, strips - first_strip), within = index - first_strip * tiles;
  return {int(within / width), int(first_strip + within % width)};
}

}  // namespace sgmm
