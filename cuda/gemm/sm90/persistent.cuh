// The frame of every Hopper kernel: one block to a multiprocessor, and a role for each warp.
//
// A `Block` type is the kernel's shared memory. It gives the tile's shape and these roles:
//   load_operands   one warp feeds the stages by bulk tensor copies
//   load_words      one warp fetches scales and bias
//   reorder         one warp rewrites what has landed; most blocks have no such role
//   multiply        kWarpgroups warpgroups multiply and store
// Another warp finds tiles, and the one that would reorder zeroes the dead rows.
//
// A small kernel first prepares the tile counter and any `kStepScales`.
#pragma once

#include <algorithm>

#include "common/launch.h"
#include "gemm/sm90/prepare.h"
#include "gemm/sm90/scheduler.cuh"
#include "pipeline/pdl.cuh"
#include "pipeline/tma.cuh"

namespace sgmm::sm90 {

struct Params {
  CUtensorMap a, b, out;
  Product product;
  BothStepScales scales;
  bool claiming;  // false if there is a cluster for every tile
};

template <class Block>
constexpr int kThreads = 128 * (Block::kWarpgroups + 1);

template <class Block>
using QueueOf = TileQueue<Block::kRows, Block::kCols, Block::kClusterBlocks, Block::kDecoding>;

template <class Block>
concept Reordering = requires(Block block, QueueOf<Block> queue) { block.reorder(queue); };

template <class Block>
struct Shared {
  Block block;
  QueueOf<Block> queue;
};

template <class Block>
__device__ void assist(Shared<Block>& shared, const Params& params, int warp) {
  const Product& product = params.product;
  if (warp == 0) {
    shared.block.load_operands(params, shared.queue);
  } else if (warp == 1) {
    shared.block.load_words(params, shared.queue);
  } else if (warp == 2) {
    if (blockIdx.x % Block::kClusterBlocks == 0) shared.queue.schedule(product, params.claiming);
  } else {
    if constexpr (Reordering<Block>) shared.block.reorder(shared.queue);
    if (product.ragged != Ragged::kRows || !product.define_dead) return;
    fill_dead_rows(product.bounds, product.out, bytes_of(product.out_dtype, product.out_pitch), 0,
                   {int(blockIdx.x), int(gridDim.x)});
  }
}

// Memory would idle for the microseconds that it takes to find the first tile. So guess that every
// group has one row of tiles: a wrong guess mostly fetches what another block wants. For one warp.
template <class Block>
__device__ void prefetch_first_weights(const Params& params) {
  constexpr int kBytesOfEachRow = (64 << 10) / Block::kCols;
  const Operand& weights = params.product.b;
  const int col_tiles = ceil_div(weights.rows, Block::kCols), group = blockIdx.x / col_tiles;
  const int start = lane_index() * bytes_of(weights.dtype, 128);
  if (group < weights.members && start < kBytesOfEachRow) {
    prefetch_box(params.b, {start, int(blockIdx.x % col_tiles * Block::kCols), group});
  }
}

extern __shared__ __align__(1024) uint8_t shared_memory[];

template <class Block>
__global__ void __launch_bounds__(kThreads<Block>, 1) __cluster_dims__(Block::kClusterBlocks, 1, 1)
    persistent(const __grid_constant__ Params params) {
  // The warpgroups share out the registers that the block starts with, in eights.
  constexpr int kPool = 65536 / kThreads<Block> / 8 * 8 * (Block::kWarpgroups + 1);
  constexpr int kAssistRegisters = Reordering<Block> ? 64 : Block::kWarpgroups == 2 ? 40 : 32;
  constexpr int kMultiplyRegisters = (kPool - kAssistRegisters) / Block::kWarpgroups / 8 * 8;
  auto& shared = *reinterpret_cast<Shared<Block>*>(shared_memory);
  if (threadIdx.x == 0) {
    shared.block.init();
    shared.queue.init(4 * Block::kWarpgroups + 2 + Reordering<Block>);
    fence_barrier_init();
  }
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 1 && elect_one()) {
    prefetch_map(params.a);
    prefetch_map(params.b);
  }
  if (Block::kDecoding && warp == 2) prefetch_first_weights<Block>(params);
  Block::kClusterBlocks > 1 ? sync_cluster() : __syncthreads();
  // Up to here, the previous kernel may still be running, so only hints may name global memory.
  wait_for_previous_kernel();
  if (warp >= 4 * Block::kWarpgroups) {
    shrink_registers<kAssistRegisters>();
    assist(shared, params, warp % 4);
  } else {
    grow_registers<kMultiplyRegisters>();
    shared.block.multiply(params, shared.queue, warp);
  }
  // No block may leave while its neighbour can still signal it.
  if (Block::kClusterBlocks > 1) sync_cluster();
}

template <class Block>
void launch_persistent(Params params, cudaStream_t stream) {
  constexpr int kBlocks = Block::kClusterBlocks;
  static_assert(sizeof(Shared<Block>) <= 227 * 1024);
  const Product& product = params.product;
  const int64_t most_tiles = (int64_t{product.out_rows()} / Block::kRows + product.bounds.groups) *
                             ceil_div(product.b.rows, Block::kCols * kBlocks);
  require(most_tiles < (1 << 30), "the product has more than 2^30 tiles");
  const int64_t clusters =
      std::min<int64_t>(most_tiles, device_attribute(cudaDevAttrMultiProcessorCount) / kBlocks);
  params.claiming = most_tiles > clusters;
  if (params.claiming || Block::kStepScales) {
    params.scales = prepare_product(product, Block::kStepScales, stream);
  }
  launch<persistent<Block>, Target::kHopper>(clusters * kBlocks, kThreads<Block>,
                                             sizeof(Shared<Block>), stream, params);
}

}  // namespace sgmm::sm90
