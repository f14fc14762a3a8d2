// The tile scheduler, which hands out the tiles of a GEMM to persistent clusters.
#pragma once

#include "gemm/tile_order.cuh"
#include "pipeline/pipeline.cuh"

namespace sgmm::sm90 {

// A tile's group, rows and columns in uniform registers. Shared-memory reads would queue behind the
// consumers' wgmmas.
__device__ inline Tile in_registers(const Tile& tile) {
  return {warp_uniform(tile.group), warp_uniform(tile.row), warp_uniform(tile.rows),
          warp_uniform(tile.col)};
}

// The usual order of a cluster's tiles. Its CTAs take neighbouring columns of the same rows.
template <int kRows, int kCols, int kClusterSize>
struct ClusterOrder : TileOrder<kRows, kCols * kClusterSize> {
  using ClusterOrder::TileOrder::TileOrder;

  __device__ static Tile part_of(const Gemm&, Tile tile, int rank) {
    tile.col += rank * kCols;
    return tile;
  }
};

// A queue of tiles in shared memory. One warp of the cluster's first CTA, its leader, finds each
// tile and posts each CTA's part of it to that CTA's queue.
//
// Clusters claim every tile from a global counter. So a cluster that starts late, because a
// collective holds its SMs, leaves its share to the others.
template <int kClusterSize>
class TileQueue {
 public:
  static constexpr int kStages = 3;

  __device__ void init(int consumer_warps) { pipeline_.init(1, consumer_warps * kClusterSize); }

  // Posts tiles until none is left, and then one without rows. One warp of the leader CTA calls it.
  // Before each further claim it calls `pace(last_tile, claims_so_far)`, which may wait, and which
  // returns whether to claim only one tile ahead of the consumers.
  template <class Order>
  __device__ void schedule(const Gemm& gemm, bool claiming, auto described, auto pace) {
    // The first claim is in flight while the bounds load.
    int claimed = claiming ? claim(gemm.scratch) : blockIdx.x / kClusterSize;
    Order order(gemm);
    PipelineState<kStages> state;
    for (int round = 1;; ++round) {
      const Tile tile = order.locate(warp_uniform(claimed));
      // A gate's tile is followed by the matching tile of the up half.
#pragma unroll 1
      for (int first_col = 0;; first_col = gemm.tiled_cols()) {
        post<Order>(gemm, described(tile, first_col), first_col, state.stage);
        if (tile.rows == 0) return;
        if (first_col || !gemm.hidden.activation.gated || gemm.paired_cols) break;
        state.advance();
        pipeline_.wait_empty(state);
      }
      if (pace(tile, round)) pipeline_.wait_empty(state.next().next());
      // The first claims are delayed, or one cluster could take all tiles of a small GEMM.
      if (claiming && round < kStages) __nanosleep(500);
      state.advance();
      pipeline_.wait_empty(state);
      claimed = claiming ? claim(gemm.scratch) : gridDim.x;
    }
  }

  // Calls `work(tile)` until the work runs out. Every warp that reads the queue calls it.
  template <class Work>
  __device__ void for_each(Work work) {
    for (PipelineState<kStages> state;; state.advance()) {
      pipeline_.wait_full(state);
      if (tiles_[state.stage].rows == 0) return;
      work(tiles_[state.stage]);
      kClusterSize == 1 ? pipeline_.release(state.stage) : pipeline_.release_to_leader(state.stage);
    }
  }

  // The same in a cluster of one, with each tile `in_registers`. If it `rehearses`, `work` first
  // gets a dummy tile at row -1, which warms the instruction cache. Both kinds of tile must share
  // one call of `work`, or the dummy would warm another inlined copy.
  template <class Work>
  __device__ void for_each(bool rehearses, Work work) {
    static_assert(kClusterSize == 1);
    PipelineState<kStages> state;
#pragma unroll 1
    for (;; rehearses = false) {
      if (!rehearses) pipeline_.wait_full(state);
      const Tile tile =
          in_registers(rehearses ? Tile{.row = -1, .rows = 1} : Tile(tiles_[state.stage]));
      if (tile.rows == 0) return;
      work(tile);
      if (tile.row < 0) continue;
      pipeline_.release(state.stage);
      state.advance();
    }
  }

 private:
  // Claims the next tile. Only lane 0 gets its index.
  __device__ static int claim(int* counter) {
    return lane_index() == 0 ? atomicAdd(counter, 1) : 0;
  }

  // Lane r posts to CTA r its part of `tile`, shifted by `first_col`. A CTA whose columns lie past
  // the end gets `col == gemm.b.rows`, and will store nothing.
  template <class Order>
  __device__ void post(const Gemm& gemm, Tile tile, int first_col, int stage) {
    const int rank = lane_index();
    if (rank >= kClusterSize) return;
    Barrier& full = pipeline_.full[stage];
    if constexpr (kClusterSize == 1) {  // asynchronous stores need a cluster of two or more
      tiles_[stage] = tile;
      full.arrive();
    } else {
      tile = Order::part_of(gemm, tile, rank);
      tile.col = tile.col < gemm.tiled_cols() ? tile.col + first_col : gemm.b.rows;
      full.arrive_expect_tx_in_cta(sizeof(Tile), rank);
      const auto store = [&](int* first, const int (&words)[4]) {
        ptx::st_async(in_cta(first, rank), words, in_cta(&full.state, rank));
      };
      store(&tiles_[stage].group, {tile.group, tile.row, tile.rows, tile.col});
      store(&tiles_[stage].out_row, {tile.out_row, tile.k_start, tile.k, tile.passes});
    }
  }

  Tile tiles_[kStages];
  Pipeline<kStages> pipeline_;
};

}  // namespace sgmm::sm90
