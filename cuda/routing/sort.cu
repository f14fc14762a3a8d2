// A deterministic counting sort by expert. The choices are cut into chunks, one for each CTA.
// `count_chunks` counts each chunk's choices of each expert. `place_choices` then gives each choice
// the row behind those of earlier experts, chunks, warps and lanes.
//
// A CTA has counters (buckets) for a window of 511 experts. With more experts than that, one CTA
// for each window reads each chunk.
#include <algorithm>

#include "common/launch.h"
#include "common/warp.cuh"
#include "routing/routing.h"

namespace sgmm {
namespace {

constexpr int kWarps = 16, kThreads = 32 * kWarps, kMinChunk = 2 * kThreads, kMaxChunks = 128;
// Bucket 0 counts the choices of all experts before the window, and bucket i those of its i-th
// expert.
constexpr int kBuckets = kThreads, kWindow = kBuckets - 1;
constexpr int kLoadsInFlight = 4;

struct Grid {
  int chunks, windows, warp_share;

  Grid(int count, int experts)
      : chunks(std::min<int64_t>(ceil_div(int64_t{count}, kMinChunk), kMaxChunks)),
        windows(ceil_div(experts, kWindow)),
        warp_share(ceil_div(int64_t{count}, chunks * kThreads) * 32) {}

  __device__ int chunk() const { return blockIdx.x % chunks; }
  __device__ int window() const { return blockIdx.x / chunks; }
};

// Calls `use(choice, bucket)` for this warp's choices, 32 at a time and in order. The bucket is
// -1 for no expert or one after the window, and `choice` may lie past the last.
template <class Use>
__device__ void for_each_choice(const Sort& sort, const Grid& grid, Use use) {
  const int64_t first = int64_t{grid.chunk() * kWarps + threadIdx.x / 32} * grid.warp_share;
  const int first_expert = grid.window() * kWindow;
  const unsigned end_expert = min(first_expert + kWindow, sort.experts);
  for (int done = 0; done < grid.warp_share; done += 32 * kLoadsInFlight) {
    const auto choice = [&](int i) { return first + done + 32 * i + lane_index(); };
    int ids[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      ids[i] = choice(i) < sort.count ? sort.ids[choice(i)] : -1;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (done + 32 * i >= grid.warp_share) break;
      use(choice(i), unsigned(ids[i]) < end_expert ? max(ids[i] - first_expert + 1, 0) : -1);
    }
  }
}

__global__ void __launch_bounds__(kThreads) count_chunks(const Sort sort, const Grid grid) {
  __shared__ int counts[kBuckets];
  counts[threadIdx.x] = 0;
  __syncthreads();
  for_each_choice(sort, grid, [&](int64_t, int bucket) {
    if (bucket >= 0) atomicAdd(counts + bucket, 1);
  });
  __syncthreads();
  sort.scratch[int64_t{blockIdx.x} * kBuckets + threadIdx.x] = counts[threadIdx.x];
}

__global__ void __launch_bounds__(kThreads) place_choices(const Sort sort, const Grid grid) {
  // `next_row` first holds each warp's count for each bucket, and later the next row that the warp
  // gives to a choice in that bucket.
  __shared__ int next_row[kWarps][kBuckets], warp_totals[kWarps];
  int (&own_rows)[kBuckets] = next_row[threadIdx.x / 32];
  const int bucket = threadIdx.x, expert = grid.window() * kWindow + bucket - 1;
  for (auto& warp_counters : next_row) warp_counters[bucket] = 0;
  __syncthreads();
  for_each_choice(sort, grid, [&](int64_t, int bucket) {
    if (bucket >= 0) atomicAdd(own_rows + bucket, 1);
  });
  int size = 0, in_earlier_chunks = 0;
  if (grid.chunks > 1 && expert < sort.experts) {
    const int* counts = sort.scratch + int64_t{grid.window()} * grid.chunks * kBuckets + bucket;
#pragma unroll 32
    for (int chunk = 0; chunk < grid.chunks; ++chunk) {
      const int count = counts[chunk * kBuckets];
      size += count;
      in_earlier_chunks += chunk < grid.chunk() ? count : 0;
    }
  }
  __syncthreads();
  if (grid.chunks == 1) {
    for (const auto& warp_counters : next_row) size += warp_counters[bucket];
  }
  const auto [start, live_rows] = scan_in_cta(size, warp_totals);
  if (grid.chunk() == 0 && bucket > 0 && expert < sort.experts) {
    sort.bounds[expert] = {start, start + size};
  }
  int row = start + in_earlier_chunks;
  for (auto& warp_counters : next_row) {
    const int count = warp_counters[bucket];
    warp_counters[bucket] = row;
    row += count;
  }
  __syncthreads();

  const bool last_window = grid.window() == grid.windows - 1;
  for_each_choice(sort, grid, [&, live_rows = live_rows](int64_t choice, int bucket) {
    const unsigned same_bucket = __match_any_sync(kWholeWarp, bucket);
    const int rank = __popc(same_bucket & ((1u << lane_index()) - 1));
    const int row = bucket > 0 ? own_rows[bucket] + rank : -1;
    __syncwarp();
    if (bucket > 0 && rank == 0) own_rows[bucket] = row + __popc(same_bucket);
    __syncwarp();
    if (choice >= sort.count) return;
    if (bucket > 0) {
      sort.choice_of_row[row] = choice;
      sort.token_of_row[row] = int(choice) / sort.per_token;
    }
    if (bucket > 0 || (bucket < 0 && last_window)) sort.row_of_choice[choice] = row;
    if (last_window && choice >= live_rows)
      sort.choice_of_row[choice] = sort.token_of_row[choice] = 0;
  });
}

}  // namespace

int64_t sort_scratch_words(int count, int experts) {
  const Grid grid(count, experts);
  return grid.chunks > 1 ? int64_t{grid.chunks} * grid.windows * kBuckets : 1;
}

void launch_sort(const Sort& sort, cudaStream_t stream) {
  const Grid grid(sort.count, sort.experts);
  const int ctas = grid.chunks * grid.windows;
  if (grid.chunks > 1) launch<count_chunks>(ctas, kThreads, 0, stream, sort, grid);
  launch<place_choices>(ctas, kThreads, 0, stream, sort, grid);
}

}  // namespace sgmm
