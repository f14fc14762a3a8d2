// Hands out the tiles of a product to persistent clusters.
#pragma once

#include "gemm/tile_order.cuh"
#include "pipeline/pipeline.cuh"

namespace sgmm::sm90 {

// Lives in shared memory. The first block of a cluster finds tiles and posts them to all of its
// blocks, which take neighbouring columns of the same rows. Clusters claim every tile from a
// counter, so one that starts late, because a collective holds its multiprocessors, owes no work.
template <int kRows, int kCols, int kBlocks, bool kDecoding>
class TileQueue {
 public:
  static constexpr int kSlots = 3, kDeep = 8192;

  __device__ void init(int reader_warps) { ring_.init(1, reader_warps * kBlocks); }

  // For one warp of the cluster's first block.
  __device__ void schedule(const Product& product, bool claiming) {
    // The first claim is in flight while the bounds load.
    int claimed = claiming ? claim(product.scratch) : blockIdx.x / kBlocks;
    TileOrder<kRows, kCols * kBlocks> order(product);
    Cursor<kSlots> at;
    for (int round = 1;; ++round) {
      const Tile tile = order.locate(uniform(claimed));
      if (lane_index() < kBlocks) post(tile, at.slot, lane_index());
      if (tile.rows == 0) return;
      // Long tiles are claimed only one ahead, or a slow cluster would end with a long backlog.
      if (kDecoding || tile.depth >= kDeep) ring_.wait_freed(at.next().next());
      // The queue first fills slowly, or one cluster could race to take all of a small job.
      if (claiming && round < kSlots) __nanosleep(500);
      at.advance();
      ring_.wait_freed(at);
      claimed = claiming ? claim(product.scratch) : gridDim.x;
    }
  }

  // For each reading warp: calls `work(tile)` until the work runs out.
  template <class Work>
  __device__ void for_each(Work work) {
    for (Cursor<kSlots> at;; at.advance()) {
      ring_.wait_filled(at);
      if (tiles_[at.slot].rows == 0) return;
      work(tiles_[at.slot]);
      kBlocks == 1 ? ring_.release(at.slot) : ring_.release_to_first(at.slot);
    }
  }

 private:
  // The first lane gets the index.
  __device__ static int claim(int* counter) {
    return lane_index() == 0 ? atomicAdd(counter, 1) : 0;
  }

  __device__ void post(const Tile& tile, int slot, int rank) {
    Barrier& filled = ring_.filled[slot];
    if constexpr (kBlocks == 1) {  // asynchronous stores need a cluster of two or more
      tiles_[slot] = tile;
      return filled.arrive();
    }
    filled.arrive_expecting_in_block(sizeof(Tile), rank);
    send_to_block(&tiles_[slot].group, {tile.group, tile.row, tile.rows, tile.col + rank * kCols},
                  filled, rank);
    send_to_block(&tiles_[slot].out_row, {tile.out_row, tile.depth_start, tile.depth}, filled,
                  rank);
  }

  Tile tiles_[kSlots];
  Ring<kSlots> ring_;
};

}  // namespace sgmm::sm90
