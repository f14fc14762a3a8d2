// FP8 stages whose tokens are gathered row by row, so that no sorted copy of them is written.
//
// TMA cannot gather, so two producer warps use cp.async. Nor can cp.async multicast, and these
// GEMMs are bound by L2: each CTA gathers half of every slab, and a relay warp sends that half to
// its peer.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class Shape, class Instruction, Scaling kScaling>
class GatheredStages : public Stages<Shape, Instruction, kScaling> {
  using Base = Stages<Shape, Instruction, kScaling>;
  static_assert(Shape::kClusterSize == 2 && Base::kStageK == kBoxWidthBytes);
  // A warp gathers the same 16 rows of every slab, four at a time, eight lanes to a row.
  static constexpr int kRowsOfWarp = kSlabRows / 4, kRowsOfLane = kRowsOfWarp / 4;

 public:
  using typename Base::Buffers, typename Base::Position;

  static CUtensorMap map_a(const Gemm&) { return {}; }

  __device__ void init() {
    Base::init(1);
    for (Barrier& gathered : gathered_) gathered.init(2 * 32);
  }

  // Loads a tile's weights by TMA, and the first warp's share of its tokens.
  __device__ void load(Buffers* buffers, const Params& params, const Tile& tile, Position& at) {
    gather(buffers, params.gemm.a, tile, at, 0, [&](int k) {
      Barrier& full = this->pipeline_.full[at.stage];
      full.arrive_expect_tx(ceil_div(tile.rows, kSlabRows) * kBoxBytes / 2 + sizeof(Buffers::b));
      Base::load_b(buffers[at.stage], params, tile, k, full);
    });
  }

  // Loads a tile's scales, and the second warp's share of its tokens.
  __device__ void load_scales(Buffers* buffers, const Params& params, const Tile& tile,
                              Position& at) {
    const typename Base::Scales::Source source(params, tile);
    gather(buffers, params.gemm.a, tile, at, 1, [&](int k) {
      source.load(this->scales_[at.stage], this->pipeline_.full[at.stage], params,
                  k / Base::kStageK);
    });
  }

  // Hands each gathered stage to the tensor cores and to the peer CTA, from a third producer warp.
  __device__ void relay(Buffers* buffers, const Tile& tile, Position& at) {
    const int slabs = uniform(ceil_div(tile.rows, kSlabRows)), rank = blockIdx.x % 2;
#pragma unroll 1
    for (int steps = Base::steps_of(tile); steps > 0; --steps, at.advance()) {
      Barrier& full = this->pipeline_.full[at.stage];
      gathered_[at.stage].wait(at.phase);
      fence_async_proxy();
      if (!elect_one()) continue;
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        if (slab == slabs) break;
        bulk_copy_to_cta(buffers[at.stage].a[slab] + rank * kBoxBytes / 2, kBoxBytes / 2, full,
                         1 - rank);
      }
      full.arrive();
    }
  }

 private:
  // Gathers one warp's rows, swizzled as TMA would, while one lane calls `start_copies(k)` for each
  // stage. Tokens that do not exist, and elements past the end of K, arrive as zeros.
  template <class Copies>
  __device__ void gather(Buffers* buffers, const Operand& a, const Tile& tile, Position& at,
                         int warp, Copies start_copies) {
    const unsigned lane = fresh_lane_index();
    const int chunk = lane % 8, first_row = (blockIdx.x % 2 * 2 + warp) * kRowsOfWarp + lane / 8;
    const int offset = first_row * kBoxWidthBytes + (chunk ^ lane / 8) * 16;
    const int slabs = uniform(ceil_div(tile.rows, kSlabRows));
    // Indices stay in registers: a shuffle or a shared-memory load would queue behind the wgmmas.
    unsigned tokens[Shape::kSlabs][kRowsOfLane];
#pragma unroll
    for (int i = 0; i < Shape::kSlabs * kRowsOfLane; ++i) {
      const int slab = i / kRowsOfLane, row = slab * kSlabRows + first_row + 4 * (i % kRowsOfLane);
      tokens[slab][i % kRowsOfLane] = row < tile.rows ? __ldg(a.gather.rows + tile.row + row) : -1;
    }
#pragma unroll 1
    for (int k = 0; k < a.k; k += Base::kStageK, at.advance()) {
      this->pipeline_.wait_empty(at);
      if (elect_one()) start_copies(k);
      __syncwarp();
      const uint32_t target = shared_address(buffers[at.stage].a) + offset;
      const int col = k + 16 * chunk;
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        if (slab == slabs) break;
#pragma unroll
        for (int i = 0; i < kRowsOfLane; ++i) {
          cp_async_row((target ^ i % 2 * 64) + slab * kBoxBytes + 4 * i * kBoxWidthBytes,
                       static_cast<const uint8_t*>(a.data) + col, a.k, tokens[slab][i],
                       col < a.k ? a.gather.source_rows : 0);
        }
      }
      gathered_[at.stage].arrive_after_cp_async();
    }
  }

  Barrier gathered_[Shape::kStages];
};

}  // namespace sgmm::sm90
