// How a layer's down GEMM starts on the hidden rows that are complete, while the up GEMM still
// runs.
//
// The up GEMM's last tiles keep only some SMs busy, and the down GEMM's CTAs start on the others.
// Each hidden row has a count of its finished steps, which may lag behind. A CTA that finds a count
// short waits for the whole up GEMM. So nothing spins, and no result depends on the counts.
#pragma once

#include <cuda/atomic>

#include "gemm/sm90/swapped/swapped.h"
#include "gemm/tile_order.cuh"
#include "pipeline/pdl.cuh"
#include "pipeline/tma.cuh"

namespace sgmm::sm90 {

__device__ inline auto finished_steps_of(const PackedTokens& hidden, int row) {
  return cuda::atomic_ref<int, cuda::thread_scope_device>(hidden.finished_steps[row]);
}

// Counts `steps` more for each row of a tile. One warp of the up GEMM calls it, after a barrier
// with the warps that wrote them.
__device__ inline void report_finished(const PackedTokens& hidden, const Tile& tile, int steps) {
#pragma unroll 1
  for (int row = fresh_lane_index(); row < tile.rows; row += 32) {
    finished_steps_of(hidden, tile.row + row).fetch_add(steps, cuda::memory_order_release);
  }
  __syncwarp();
}

// Tells a warp of the down GEMM when it has to wait for the up GEMM.
class Handover {
 public:
  __device__ Handover(bool chained, int early_tiles) : tiles_left_(chained ? early_tiles : -1) {}

  // Whether the warp must call `pdl_wait` before it loads the tokens of this tile, its next one.
  __device__ bool must_wait(const PackedTokens& hidden, const Tile& tile) {
    if (tiles_left_ < 0) return false;
    tiles_left_ = tiles_left_ > 0 && is_finished(hidden, tile) ? tiles_left_ - 1 : -1;
    return tiles_left_ < 0;
  }

 private:
  __device__ static bool is_finished(const PackedTokens& hidden, const Tile& tile) {
    bool finished = true;
#pragma unroll 1
    for (int row = fresh_lane_index(); row < tile.rows; row += 32) {
      const int steps = finished_steps_of(hidden, tile.row + row).load(cuda::memory_order_acquire);
      finished &= steps == hidden.steps;
    }
    __syncwarp();
    ptx::fence_proxy_async(ptx::space_global);  // since TMA reads the rows
    return __all_sync(kWholeWarp, finished);
  }

  int tiles_left_;  // for which the counts are still worth reading, or -1 after the wait
};

}  // namespace sgmm::sm90
