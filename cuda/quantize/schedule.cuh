// How a quantizer's CTAs share the work on a ragged matrix. A work item is one strip of 128 columns
// of one tile of rows.
#pragma once

#include <algorithm>

#include "common/groups.cuh"
#include "common/launch.h"

namespace sgmm {

// The number of CTAs for `items`. The cap keeps a buffer of mostly dead rows from launching many
// idle CTAs.
inline int64_t capped_grid(int64_t items) {
  constexpr int kCtasPerSm = 64;
  return std::min<int64_t>(items, kCtasPerSm * device_attribute(cudaDevAttrMultiProcessorCount));
}

// The tiles from the first group's start to the last group's end.
__device__ inline Span live_tiles(const Bounds& bounds) {
  const int last = bounds.groups - 1, first = first_tile(0, span_of(bounds, 0).start);
  return {first, max(first_tile(last, span_of(bounds, last).end()) + 1 - first, 0)};
}

// This CTA's share of `count` items. A contiguous range keeps the items in flight close together.
__device__ inline Span own_range(unsigned count) {
  const unsigned each = ceil_div(count, gridDim.x), start = min(blockIdx.x * each, count);
  return {int(start), int(min(each, count - start))};
}

// The tile and the strip of item `index` of a gathered matrix. A panel is a few neighbouring
// strips. Items go through all tiles of one panel before the next, so that the panel's columns of
// the source stay in L2 while each token is read for several rows.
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
