// Finding groups and dead rows on the device.
#pragma once

#include "common/groups.h"
#include "common/warp.cuh"

namespace sgmm {

struct Span {
  int start;
  int size;

  __device__ int end() const { return start + size; }
  __device__ bool holds(int row) const { return row >= start && row < end(); }
};

// Reads a group's rows. They are clamped, so that no value in device memory leads a kernel out of
// its buffers.
__device__ inline Span span_of(const Bounds& bounds, int group) {
  const int2 raw = __ldg(bounds.spans + group);
  const int start = min(max(raw.x, 0), bounds.rows);
  return {start, min(max(raw.y, start), bounds.rows) - start};
}

// The rows from the first group's start to the last one's end, with any gaps between groups.
__device__ inline Span span_of_all_groups(const Bounds& bounds) {
  const int start = span_of(bounds, 0).start;
  return {start, span_of(bounds, bounds.groups - 1).end() - start};
}

// The index of a group's first tile. The formula leaves room for a partial last tile in each
// earlier group, so it needs no prefix sum, but some tiles stay unused. For groups of 200, 56 and
// 100 rows:
//   tile  0      1        2        3       4
//   rows  0-127  128-199  200-255  unused  256-355
__device__ inline int first_tile(int group, int start) { return start / kTile + group; }

// The rows of one tile. An unused tile has none.
struct RowTile {
  int group;
  Span rows;
};

// Finds the group and the rows of a tile. The whole warp must call it.
__device__ inline RowTile find_row_tile(const Bounds& bounds, int tile) {
  const int group = last_where(bounds.groups, [&](int index) {
    return first_tile(index, span_of(bounds, index).start) <= tile;
  });
  const Span span = span_of(bounds, group);
  const int index = tile - first_tile(group, span.start);
  if (index < 0 || index >= ceil_div(span.size, kTile)) return {group, {0, 0}};
  return {group, {span.start + index * kTile, min(span.size - index * kTile, kTile)}};
}

// This warp's index among the `count` warps that share a job.
struct Worker {
  int index;
  int count;
};

// Numbers the warps of the grid's first `ctas` CTAs.
__device__ inline Worker warp_among_ctas(int ctas) {
  const int warps = blockDim.x / 32;
  return {int(blockIdx.x * warps + threadIdx.x / 32), min(int(gridDim.x), ctas) * warps};
}

// Fills this warp's share of bytes `begin` to `end` with `pattern`, which repeats from every 4-byte
// boundary. The first warp also writes the unaligned bytes at both ends.
__device__ inline void fill_bytes(void* buffer, int64_t begin, int64_t end, uint32_t pattern,
                                  Worker worker) {
  auto* bytes = static_cast<uint8_t*>(buffer);
  const int64_t body_begin = min((begin + 15) & ~15, end);
  const int64_t body_end = max(end & ~15, body_begin);
  if (worker.index == 0) {
    const bool head = lane_index() < 16;
    const int64_t at = (head ? begin : body_end) + lane_index() % 16;
    if (at < (head ? body_begin : end)) bytes[at] = pattern >> 8 * (at & 3);
  }
  for (int64_t at = body_begin + 16 * (worker.index * 32 + lane_index()); at < body_end;
       at += 16 * 32 * worker.count) {
    *reinterpret_cast<uint4*>(bytes + at) = {pattern, pattern, pattern, pattern};
  }
}

// Fills this warp's share of the dead rows. Each lane checks the gap in front of one group, and the
// warp then fills every gap that has rows. `buffer` is 16-byte aligned.
__device__ inline void fill_dead_rows(const Bounds& bounds, void* buffer, int64_t row_bytes,
                                      uint32_t pattern, Worker worker) {
  for (int window = 0; window <= bounds.groups; window += 32) {
    const int next = window + lane_index();
    const int begin = next > 0 && next <= bounds.groups ? span_of(bounds, next - 1).end() : 0;
    const int end = next < bounds.groups ? span_of(bounds, next).start : bounds.rows;
    for (unsigned gaps = __ballot_sync(kWholeWarp, next <= bounds.groups && begin < end); gaps;
         gaps &= gaps - 1) {
      const int owner = __ffs(gaps) - 1;
      fill_bytes(buffer, __shfl_sync(kWholeWarp, begin, owner) * row_bytes,
                 __shfl_sync(kWholeWarp, end, owner) * row_bytes, pattern, worker);
    }
  }
}

}  // namespace sgmm
