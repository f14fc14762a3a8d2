// The mainloop of quantized operands. Four producer warps fetch and upcast the next step while the
// others multiply this one, with one barrier for each step. Each operand has a feed, which leaves a
// box of bfloat16 in shared memory.
#pragma once

#include "gemm/sm80/upcast_feed.cuh"

namespace sgmm::sm80 {

// The feed of bfloat16 tokens.
class PlainFeed {
 public:
  struct Shared {
    Box<kTileRows, 2 * kStageK> boxes[kStages];

    __device__ auto& box(int phase) { return boxes[phase]; }
    __device__ float unit_change(int, int) const { return 1.f; }
  };

  __device__ PlainFeed(const Operand& operand, const Panel& panel, int plane)
      : pieces_(operand, panel, plane) {}

  __device__ void fetch(Shared& shared, int phase) { pieces_.fetch(shared.box(phase), phase); }
  __device__ void read_codes(const Shared&, int) {}
  __device__ bool take_scales(Shared&, int) { return false; }
  __device__ void upcast(Shared&, int) const {}

 private:
  KMajorPieces<kTileRows, 16, kStageK, kUpcastingThreads> pieces_;
};

// It takes whole rounds of phases, after the last of which the unit returns to 1.
template <class A, class B>
class UpcastMainloop {
 public:
  static constexpr int kTileCols = kWideTile, kProducers = kUpcastingThreads;

  __device__ void produce(const Gemm& gemm, const Tile& tile, int pair) {
    A a(gemm.a, tile.a, gemm.plane_pairs.a[pair]);
    B b(gemm.b, tile.b, 0);
    const auto fetch = [&](int phase) {
      a.fetch(a_, phase);
      b.fetch(b_, phase);
      cp_async_commit();
    };
    const auto publish = [&](int phase) {
      cp_async_wait<kStages - 2>();
      a.read_codes(a_, phase);
      b.read_codes(b_, phase);
      const bool changes_unit = a.take_scales(a_, phase) | b.take_scales(b_, phase);
      a.upcast(a_, phase);
      b.upcast(b_, phase);
      meet(phase, changes_unit);
    };
#pragma unroll
    for (int phase = 0; phase < kStages - 1; ++phase) fetch(phase);
    publish(0);
#pragma unroll 1
    for (int k_left = uniform(tile.a.ks.size); k_left > 0; k_left -= kTile) {
#pragma unroll
      for (int phase = 0; phase < kStages; ++phase) {
        fetch((phase + kStages - 1) % kStages);
        publish((phase + 1) % kStages);
      }
    }
  }

  __device__ void run(Accumulator<kTileCols>& acc, const Gemm&, const Tile& tile, int) {
    if (meet(0, false)) change_unit(acc, 0);
#pragma unroll 1
    for (int k_left = uniform(tile.a.ks.size); k_left > 0; k_left -= kTile) {
#pragma unroll
      for (int phase = 0; phase < kStages; ++phase) {
        multiply(acc, phase, 0);
        multiply(acc, phase, 2);
        const int next = (phase + 1) % kStages;
        if (meet(next, false)) change_unit(acc, next);
      }
    }
  }

 private:
  // Returns whether a row changes its unit at `phase`.
  __device__ static bool meet(int phase, bool changes_unit) {
    if (B::may_change_unit(phase)) return any_in_roles<kThreads + kProducers>(changes_unit);
    sync_roles<kThreads + kProducers>();
    return false;
  }

  __device__ void multiply(Accumulator<kTileCols>& acc, int phase, int chunk) {
    uint4 a[kDown];
#pragma unroll
    for (int i = 0; i < kDown; ++i)
      a[i] = load_fragment<false, false>(a_.box(phase), warp_row(), i, chunk);
#pragma unroll
    for (int across = 0; across < kAcross; across += 2) {
      const uint4 b =
          load_fragment<true, false>(b_.box(phase), warp_col<kTileCols>(), across / 2, chunk);
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        mma<DType::kBF16>(acc[down][across], a[down], b.x, b.y);
        mma<DType::kBF16>(acc[down][across + 1], a[down], b.z, b.w);
      }
    }
  }

  __device__ void change_unit(Accumulator<kTileCols>& acc, int phase) const {
    const int row = warp_row() + lane_index() / 4;
    const int col = warp_col<kTileCols>() + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4 * kDown * kAcross; ++i) {
      const int across = i / (4 * kDown), down = i / 4 % kDown, entry = i % 4;
      float& sum = acc[down][across][entry];
      sum = sum * a_.unit_change(phase, row + 16 * down + entry / 2 * 8) *
            b_.unit_change(phase, col + 8 * across + entry % 2);
    }
  }

  typename A::Shared a_;
  typename B::Shared b_;
};

}  // namespace sgmm::sm80
