// The kernel that all Hopper GEMMs share: one persistent, warp-specialized CTA on each SM.
//
// A `Cta` object is the kernel's shared memory. Its type gives the tile's shape and these roles:
//   consume         `kWarpgroups` consumer warpgroups multiply and store
//   load_operands   producer warp 0 fills the stages by TMA
//   load_scales     producer warp 1 fetches scales and bias
//   relay           producer warp 3 does further work on each stage that has arrived, before the
//                   consumers get it; only a `kRelaying` CTA has this role
// Producer warp 2 schedules the tiles, and warp 3 also zeroes the result's dead rows. Every role
// reads the same sequence of tiles from a `TileQueue`.
//
// Some kernels reuse these roles. `load_scales` may also gather rows or transpose weights. With
// dact the last consumer warpgroup multiplies nothing, and runs the epilogue.
//
// A `Converting` CTA has one more warpgroup, between the consumers and the producers. Its role,
// `convert`, converts weights or gathers rows in the stages.
//
// A small kernel (prepare.h) first zeroes the tile counter, and with `kStepScales` transposes the
// block scales.
//
// A `Chaining` CTA is one of a chain of kernels, the first of which zeroes the counter. It may
// start its work before the previous one has ended, and its consumers wait for that only through
// the queue. Warps 1 and 3 both load its scales.
#pragma once

#include <algorithm>
#include <concepts>

#include "common/launch.h"
#include "gemm/sm90/prepare.h"
#include "gemm/sm90/scheduler.cuh"
#include "pipeline/pdl.cuh"
#include "pipeline/tma.cuh"

namespace sgmm::sm90 {

struct Params {
  CUtensorMap a, b, out;
  Gemm gemm;
  CUtensorMap second_half;
  BothStepScales scales;
  bool claiming;  // whether tiles are claimed from the counter; if not, each has its own cluster
  bool chained;   // whether the roles that load tokens wait for the previous kernel, and no others
};

template <class Cta>
concept Chaining = Cta::kChaining;
constexpr int kScaleWarps = 2;

template <class Cta>
concept Converting = Cta::kConverterRegisters > 0;

template <class Cta>
constexpr int kThreads = 128 * (Cta::kWarpgroups + Converting<Cta> + 1);

// The registers of each consumer thread: a share of what the other warpgroups give up, rounded down
// to a multiple of 8.
template <class Cta>
constexpr int kConsumerRegisters = [] {
  int pool = 65536 / kThreads<Cta> / 8 * 8 * (kThreads<Cta> / 128) - Cta::kProducerRegisters;
  if constexpr (Converting<Cta>) pool -= Cta::kConverterRegisters;
  return pool / Cta::kWarpgroups / 8 * 8;
}();

// From this K on, a cluster claims only one tile ahead, or a slow one would end with a long
// backlog. Decode is bound by memory, and always does.
constexpr int kLongK = 8192;

template <class Cta>
using QueueOf = TileQueue<Cta::kClusterSize>;

// What the kernel asks of a `Cta`. The kernel's `Arguments` are `Params`, or extend them.
template <class Cta, class Arguments>
concept PersistentCta = requires(Cta cta, const Arguments& params, QueueOf<Cta> queue, int warp) {
  typename Cta::Order;
  requires Cta::kWarpgroups > 0 && Cta::kProducerRegisters % 8 == 0;
  { Cta::kStepScales } -> std::convertible_to<bool>;
  cta.init();
  cta.load_operands(params, queue);
  requires Chaining<Cta> || requires { cta.load_scales(params, queue); };
  cta.consume(params, queue, warp);
  requires !Cta::kRelaying || requires { cta.relay(params, queue); };
};

template <class Cta>
struct Shared {
  Cta cta;
  QueueOf<Cta> queue;
};

template <class Cta>
__device__ void produce(Shared<Cta>& shared, const auto& params, int warp) {
  const Gemm& gemm = params.gemm;
  if (warp == 0) {
    shared.cta.load_operands(params, shared.queue);
  } else if (warp == 2) {
    // A `Cta` may add to each tile what all of its roles need to know.
    const auto described = [&](const Tile& tile, int first_col) {
      if constexpr (requires { Cta::described(params, tile, first_col); }) {
        return Cta::described(params, tile, first_col);
      }
      return tile;
    };
    if constexpr (Chaining<Cta>) {
      const auto pace = [&](const Tile&, int tiles) {
        shared.cta.wait_nearly_loaded(tiles);
        return false;
      };
      shared.queue.template schedule<typename Cta::Order>(gemm, params.claiming, described, pace);
    } else if (blockIdx.x % Cta::kClusterSize == 0) {
      const auto pace = [](const Tile& tile, int) { return Cta::kDecode || tile.k >= kLongK; };
      shared.queue.template schedule<typename Cta::Order>(gemm, params.claiming, described, pace);
    }
  } else {
    if constexpr (Chaining<Cta>) {
      shared.cta.load_scales(params, shared.queue, warp / 2);
    } else if (warp == 1) {
      shared.cta.load_scales(params, shared.queue);
    } else if constexpr (Cta::kRelaying) {
      shared.cta.relay(params, shared.queue);
    }
    if (warp == 1 || gemm.grouping != Grouping::kM || !gemm.zero_padding) return;
    fill_dead_rows(gemm.bounds, gemm.out, bytes_of(gemm.out_dtype, gemm.out_pitch), 0,
                   {int(blockIdx.x), int(gridDim.x)});
  }
}

// Prefetches weights into L2 while the first tile is being found, or memory would idle for
// microseconds. It guesses this CTA's tile by assuming one row of tiles in every group. A wrong
// guess mostly fetches what another CTA wants. One warp calls it.
template <class Cta>
__device__ void prefetch_first_weights(const Params& params) {
  constexpr int kBytesPerRow = (64 << 10) / Cta::kCols;
  const Operand& weights = params.gemm.b;
  const int col_tiles = ceil_div(weights.rows, Cta::kCols), group = blockIdx.x / col_tiles;
  const int start = lane_index() * bytes_of(weights.dtype, 128);
  if (group < weights.batch && start < kBytesPerRow) {
    tma_prefetch_evict_first(params.b, {start, int(blockIdx.x % col_tiles * Cta::kCols), group});
  }
}

extern __shared__ __align__(1024) uint8_t shared_memory[];

template <class Cta, class Arguments>
__global__ void __launch_bounds__(kThreads<Cta>, 1) __cluster_dims__(Cta::kClusterSize, 1, 1)
    persistent(const __grid_constant__ Arguments params) {
  constexpr int kProducer = kThreads<Cta> / 32 - 4;  // the first producer warp
  auto& shared = *reinterpret_cast<Shared<Cta>*>(shared_memory);
  if (threadIdx.x == 0) {
    shared.cta.init();
    shared.queue.init(kProducer + 2 + (Cta::kRelaying || Chaining<Cta>));
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp == 1 && elect_one()) {
    if (Chaining<Cta> || !params.gemm.a.gather.present()) prefetch_tensor_map(params.a);
    if (Chaining<Cta> || !params.gemm.b.gather.present()) prefetch_tensor_map(params.b);
    if (Chaining<Cta> && params.gemm.paired_cols) prefetch_tensor_map(params.second_half);
  }
  if (Cta::kDecode && warp == 2) prefetch_first_weights<Cta>(params);
  if constexpr (Chaining<Cta>) {
    if (warp == 2) Cta::prefetch_guess(params);
  }
  Cta::kClusterSize > 1 ? sync_cluster() : __syncthreads();
  // The previous kernel may run until here, so the code above may only prefetch from global memory.
  if (!Chaining<Cta> || (warp >= kProducer && !params.chained)) pdl_wait();
  // One thread's call counts for its whole CTA, so the consumers, which skip the wait, make none.
  if (Chaining<Cta> && warp >= kProducer) pdl_launch_dependents();
  if (warp >= kProducer) {
    ptx::setmaxnreg_dec(ptx::n32_t<Cta::kProducerRegisters>());
    produce(shared, params, warp % 4);
  } else if (Converting<Cta> && warp >= 4 * Cta::kWarpgroups) {
    if constexpr (Converting<Cta>) {
      ptx::setmaxnreg_dec(ptx::n32_t<Cta::kConverterRegisters>());
      shared.cta.convert(params, shared.queue);
    }
  } else {
    ptx::setmaxnreg_inc(ptx::n32_t<kConsumerRegisters<Cta>>());
    shared.cta.consume(params, shared.queue, warp);
  }
  // No CTA may leave while its peer can still signal it.
  if (Cta::kClusterSize > 1) sync_cluster();
}

template <class Cta, class Arguments = Params>
  requires PersistentCta<Cta, Arguments>
void launch_persistent(Arguments params, cudaStream_t stream) {
  constexpr int kCtas = Cta::kClusterSize;
  static_assert(sizeof(Shared<Cta>) <= 227 * 1024);
  const Gemm& gemm = params.gemm;
  const int partial_tiles = std::min(gemm.bounds.groups, std::max(gemm.out_rows(), 1));
  const int64_t max_tiles = (int64_t{gemm.out_rows()} / Cta::kRows + partial_tiles) *
                            ceil_div(gemm.tiled_cols(), Cta::kCols * kCtas);
  require(max_tiles < (1 << 30), "the GEMM has more than 2^30 tiles");
  const int64_t clusters =
      std::min<int64_t>(max_tiles, device_attribute(cudaDevAttrMultiProcessorCount) / kCtas);
  params.claiming = max_tiles > clusters;
  if (!Chaining<Cta> && (params.claiming || Cta::kStepScales)) {
    params.scales = prepare_gemm(gemm, Cta::kStepScales, stream);
  }
  launch<persistent<Cta, Arguments>, Target::kHopper>(clusters * kCtas, kThreads<Cta>,
                                                      sizeof(Shared<Cta>), stream, params);
}

}  // namespace sgmm::sm90
