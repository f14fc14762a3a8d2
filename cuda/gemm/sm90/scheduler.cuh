// The tile scheduler, which hands out the tiles of a GEMM to persistent clusters.
#pragma once

#include "gemm/tile_order.cuh"
#include "pipeline/pipeline.cuh"

namespace sgmm::sm90 {

// A queue of tiles in shared memory. A cluster's leader CTA finds tiles and posts them to all of
// its CTAs, which take neighbouring columns of the same rows. Clusters claim every tile from a
// counter, so one that starts late, because a collective holds its SMs, owes no work.
template <int kRows, int kCols, int kClusterSize, bool kDecode>
class TileQueue {
 public:
  static constexpr int kStages = 3, kLongK = 8192;

  __device__ void init(int consumer_warps) { pipeline_.init(1, consumer_warps * kClusterSize); }

  // Posts tiles until none is left. For one warp of the leader CTA.
  __device__ void schedule(const Gemm& gemm, bool claiming) {
    // The first claim is in flight while the bounds load.
    int claimed = claiming ? claim(gemm.scratch) : blockIdx.x / kClusterSize;
    TileOrder<kRows, kCols * kClusterSize> order(gemm);
    PipelineState<kStages> at;
    for (int round = 1;; ++round) {
      const Tile tile = order.locate(uniform(claimed));
      post(gemm, tile, 0, at.stage);
      if (tile.rows == 0) return;
      if (gemm.hidden.activation.gated) {
        at.advance();
        pipeline_.wait_empty(at);
        post(gemm, tile, gemm.tiled_cols(), at.stage);
      }
      // Long tiles are claimed only one ahead, or a slow cluster would end with a long backlog.
      if (kDecode || tile.k >= kLongK) pipeline_.wait_empty(at.next().next());
      // The queue first fills slowly, or one cluster could race to take all of a small job.
      if (claiming && round < kStages) __nanosleep(500);
      at.advance();
      pipeline_.wait_empty(at);
      claimed = claiming ? claim(gemm.scratch) : gridDim.x;
    }
  }

  // Calls `work(tile)` until the work runs out. For each warp that reads the queue.
  template <class Work>
  __device__ void for_each(Work work) {
    for (PipelineState<kStages> at;; at.advance()) {
      pipeline_.wait_full(at);
      if (tiles_[at.stage].rows == 0) return;
      work(tiles_[at.stage]);
      kClusterSize == 1 ? pipeline_.release(at.stage) : pipeline_.release_to_leader(at.stage);
    }
  }

 private:
  // The first lane gets the index.
  __device__ static int claim(int* counter) {
    return lane_index() == 0 ? atomicAdd(counter, 1) : 0;
  }

  // Gives each CTA its columns of `tile`, counted from `first_col`. For the whole warp.
  __device__ void post(const Gemm& gemm, Tile tile, int first_col, int stage) {
    const int rank = lane_index();
    if (rank >= kClusterSize) return;
    Barrier& full = pipeline_.full[stage];
    if constexpr (kClusterSize == 1) {  // asynchronous stores need a cluster of two or more
      tiles_[stage] = tile;
      return full.arrive();
    }
    tile.col += rank * kCols;
    tile.col = tile.col < gemm.tiled_cols() ? tile.col + first_col : gemm.b.rows;
    full.arrive_expect_tx_in_cta(sizeof(Tile), rank);
    const auto store = [&](int* first, const int (&words)[4]) {
      ptx::st_async(in_cta(first, rank), words, in_cta(&full.state, rank));
    };
    store(&tiles_[stage].group, {tile.group, tile.row, tile.rows, tile.col});
    store(&tiles_[stage].out_row, {tile.out_row, tile.k_start, tile.k, tile.passes});
  }

  Tile tiles_[kStages];
  Pipeline<kStages> pipeline_;
};

}  // namespace sgmm::sm90
