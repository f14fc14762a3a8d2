// Stages whose rows of `a` are gathered from the tokens, so that no sorted copy is written.
//
// TMA cannot gather, so warps use cp.async. That cannot multicast, and these GEMMs are bound by L2.
// So each CTA of the cluster gathers only half of every slab, and its relay warp copies that half
// to the other CTA. With two gathering warps:
//   rows of a slab   0-15     16-31    32-47    48-63
//   gathered by      CTA 0    CTA 0    CTA 1    CTA 1
//                    warp 0   warp 1   warp 0   warp 1
//
// A 16-bit GEMM has the registers for a warpgroup that does nothing else. In FP8 the producer warps
// that load the weights and the scales gather too.
#pragma once

#include "gemm/sm90/gather_indices.cuh"
#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class Shape, class Instruction, Scaling kScaling>
class GatheredStages : public Stages<Shape, Instruction, kScaling> {
  using Base = Stages<Shape, Instruction, kScaling>;
  static_assert(Shape::kClusterSize == 2);
  static constexpr int kElementBytes = kBoxWidthBytes / Base::kStageK;
  static constexpr bool kHasOwnWarps = !Base::Scales::kPresent;
  static constexpr int kGatherers = kHasOwnWarps ? 4 : 2;
  // A warp gathers the same rows of every slab, four at a time, eight lanes to a row.
  static constexpr int kRowsPerWarp = kSlabRows / 2 / kGatherers, kRowsPerLane = kRowsPerWarp / 4;

 public:
  using typename Base::Buffers, typename Base::State;

  static constexpr bool kAddsLowRank = false;
  static constexpr int kConverterRegisters = kHasOwnWarps ? 40 : 0;

  static CUtensorMap map_a(const Gemm&) { return {}; }

  // The scheduler learns of a tile first, and so brings its indices at least as far as L2.
  __device__ static Tile described(const Params& params, const Tile& tile, int) {
    prefetch_indices(params.gemm.a.gather, {tile.row, tile.rows});
    return tile;
  }

  __device__ void init() {
    Base::init(1);
    for (Barrier& gathered : gathered_) gathered.init(kGatherers * 32);
  }

  // Loads a tile's weights by TMA, and in FP8 the first warp's share of its tokens.
  __device__ void load(Buffers* buffers, const Params& params, const Tile& tile, State& state) {
    const auto load_weights = [&](int k) {
      Barrier& full = this->pipeline_.full[state.stage];
      full.arrive_expect_tx(ceil_div(tile.rows, kSlabRows) * kBoxBytes / 2 + sizeof(Buffers::b));
      Base::load_b(buffers[state.stage], params, tile, k, full);
    };
    if constexpr (kHasOwnWarps) {
#pragma unroll 1
      for (int k = 0; k < params.gemm.a.k; k += Base::kStageK, state.advance()) {
        this->pipeline_.wait_empty(state);
        if (elect_one()) load_weights(k);
      }
    } else {
      gather(buffers, params.gemm.a, tile, state, 0, load_weights);
    }
  }

  // In FP8, loads a tile's scales and the second warp's share of its tokens. Otherwise this warp is
  // free to run ahead.
  __device__ void load_scales(Buffers* buffers, const Params& params, const Tile& tile,
                              State& state) {
    if constexpr (kHasOwnWarps) {
      prefetch_indices(params.gemm.a.gather, {tile.row, tile.rows});
    } else {
      const typename Base::Scales::Source source(params, tile);
      gather(buffers, params.gemm.a, tile, state, 1, [&](int k) {
        source.load(this->scales_[state.stage], this->pipeline_.full[state.stage], params,
                    k / Base::kStageK);
      });
    }
  }

  __device__ void convert(Buffers* buffers, const Gemm& gemm, const Tile& tile, State& state) {
    gather(buffers, gemm.a, tile, state, threadIdx.x / 32 % kGatherers, [](int) {});
  }

  // Waits for this CTA's half of each stage, makes it visible to the tensor cores, and copies it to
  // the other CTA. A third producer warp calls it.
  __device__ void relay(Buffers* buffers, const Gemm&, const Tile& tile, State& state) {
    const int slabs = warp_uniform(ceil_div(tile.rows, kSlabRows)), rank = blockIdx.x % 2;
#pragma unroll 1
    for (int steps = Base::steps_of(tile); steps > 0; --steps, state.advance()) {
      Barrier& full = this->pipeline_.full[state.stage];
      gathered_[state.stage].wait(state.phase);
      fence_async_proxy();
      if (!elect_one()) continue;
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        if (slab == slabs) break;
        bulk_copy_to_cta(buffers[state.stage].a[slab] + rank * kBoxBytes / 2, kBoxBytes / 2, full,
                         1 - rank);
      }
      full.arrive();
    }
  }

 private:
  // Gathers one warp's rows, swizzled as TMA would, while one lane calls `start_copies(k)` for each
  // stage. Tokens that do not exist, and elements past the end of K, arrive as zeros.
  template <class Copies>
  __device__ void gather(Buffers* buffers, const Operand& a, const Tile& tile, State& state,
                         int warp, Copies start_copies) {
    const unsigned lane = fresh_lane_index();
    const int chunk = lane % 8,
              first_row = (blockIdx.x % 2 * kGatherers + warp) * kRowsPerWarp + lane / 8;
    const int offset = first_row * kBoxWidthBytes + (chunk ^ lane / 8) * 16;
    const int slabs = warp_uniform(ceil_div(tile.rows, kSlabRows));
    // Indices stay in registers: a shuffle or a shared-memory load would queue behind the wgmmas.
    unsigned tokens[Shape::kSlabs][kRowsPerLane];
#pragma unroll
    for (int i = 0; i < Shape::kSlabs * kRowsPerLane; ++i) {
      const int slab = i / kRowsPerLane,
                row = slab * kSlabRows + first_row + 4 * (i % kRowsPerLane);
      tokens[slab][i % kRowsPerLane] = row < tile.rows ? __ldg(a.gather.rows + tile.row + row) : -1;
    }
#pragma unroll 1
    for (int k = 0; k < a.k; k += Base::kStageK, state.advance()) {
      this->pipeline_.wait_empty(state);
      if (elect_one()) start_copies(k);
      __syncwarp();
      const uint32_t target = shared_address(buffers[state.stage].a) + offset;
      const int col = k + 16 / kElementBytes * chunk;
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        if (slab == slabs) break;
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
          cp_async_row((target ^ i % 2 * 64) + slab * kBoxBytes + 4 * i * kBoxWidthBytes,
                       static_cast<const uint8_t*>(a.data) + kElementBytes * unsigned(col),
                       kElementBytes * unsigned(a.k), tokens[slab][i],
                       col < a.k ? a.gather.source_rows : 0);
        }
      }
      gathered_[state.stage].arrive_after_cp_async();
    }
  }

  Barrier gathered_[Shape::kStages];
};

}  // namespace sgmm::sm90
