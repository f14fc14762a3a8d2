// A deterministic counting sort by expert. One kernel counts each chunk of the choices, and another
// places each choice behind those of earlier experts, chunks, warps and lanes.
//
// A CTA's counters cover a window of the experts, so with very many, several CTAs read each chunk.
#include <algorithm>

#include "common/launch.h"
#include "common/warp.cuh"
#include "routing/routing.h"

namespace sgmm {
namespace {

constexpr int kWarps = 16, kThreads = 32 * kWarps, kLeastChunk = 2 * kThreads, kMostChunks = 128;
// A window's first bucket takes all the experts before it.
constexpr int kBuckets = kThreads, kWindow = kBuckets - 1;
constexpr int kBatch = 4;  // loads in flight for each lane

struct Grid {
  int chunks, windows, warp_share;

  Grid(int count, int experts)
      : chunks(std::min<int64_t>(ceil_div(int64_t{count}, kLeastChunk), kMostChunks)),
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
  for (int done = 0; done < grid.warp_share; done += 32 * kBatch) {
    const auto choice = [&](int i) { return first + done + 32 * i + lane_index(); };
    int ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ids[i] = choice(i) < sort.count ? sort.ids[choice(i)] : -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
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
  // First each warp's count in each bucket, and then the next row that it gives out there.
  __shared__ int next_row[kWarps][kBuckets], of_warps[kWarps];
  int (&own_rows)[kBuckets] = next_row[threadIdx.x / 32];
  const int bucket = threadIdx.x, expert = grid.window() * kWindow + bucket - 1;
  for (auto& of_warp : next_row) of_warp[bucket] = 0;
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
    for (const auto& of_warp : next_row) size += of_warp[bucket];
  }
  const auto [start, live_rows] = scan_in_cta(size, of_warps);
  if (grid.chunk() == 0 && bucket > 0 && expert < sort.experts) {
    sort.bounds[expert] = {start, start + size};
  }
  int row = start + in_earlier_chunks;
  for (auto& of_warp : next_row) {
    const int count = of_warp[bucket];
    of_warp[bucket] = row;
    row += count;
  }
  __syncthreads();

  const bool last_window = grid.window() == grid.windows - 1;
  for_each_choice(sort, grid, [&, live_rows = live_rows](int64_t choice, int bucket) {
    const unsigned alike = __match_any_sync(kWholeWarp, bucket);
    const int rank = __popc(alike & ((1u << lane_index()) - 1));
    const int row = bucket > 0 ? own_rows[bucket] + rank : -1;
    __syncwarp();
    if (bucket > 0 && rank == 0) own_rows[bucket] = row + __popc(alike);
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
