// The mainloop for 16-bit operands: a cp.async pipeline with one CTA barrier for each step. A step
// has two halves of 16 of K, and the fragments of each load while the previous half multiplies.
#pragma once

#include "gemm/sm80/accumulators.cuh"
#include "gemm/sm80/loaders.cuh"

namespace sgmm::sm80 {

template <DType kType, bool kAMnMajor, bool kBMnMajor>
class PlainMainloop {
  // The loop is unrolled over the four stages, which together hold 128 of K.
  static constexpr int kStages = 4, kStageK = kTile / kStages, kTileCols = 256;

  template <int kRows, bool kMnMajor>
  using Loader =
      std::conditional_t<kMnMajor, MnMajorLoader<kRows, kStageK>, KMajorLoader<kRows, 16, kStageK>>;
  template <int kRows, bool kMnMajor>
  using Stage = SmemTile<kMnMajor ? kStageK : kRows, 2 * (kMnMajor ? kRows : kStageK)>;

 public:
  using Accumulator = PlainAccumulator<kTileCols>;

  __device__ void run(Accumulator& acc, const Gemm& gemm, const Tile& tile, int plane_pair) {
    Loader<kTileRows, kAMnMajor> a(gemm.a, tile.a, gemm.plane_pairs.a[plane_pair]);
    Loader<kTileCols, kBMnMajor> b(gemm.b, tile.b, gemm.plane_pairs.b[plane_pair]);
    const auto fetch = [&](int stage) {
      a.fetch(a_[stage], stage);
      b.fetch(b_[stage], stage);
      cp_async_commit();
    };
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
    cp_async_wait<kStages - 2>();
    __syncthreads();
    Fragments first_half = load(0, 0);
#pragma unroll 1
    for (int k_left = warp_uniform(tile.a.ks.size);; k_left -= kTile) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        if (stage * kStageK >= k_left) return;
        const Fragments second_half = load(stage, 2);
        fetch((stage + kStages - 1) % kStages);
        multiply(acc, first_half);
        cp_async_wait<kStages - 2>();
        __syncthreads();
        first_half = load((stage + 1) % kStages, 0);
        multiply(acc, second_half);
      }
    }
  }

 private:
  static constexpr int kMTiles = Accumulator::kRows / 16, kNTiles = Accumulator::kCols / 8;

  struct Fragments {
    uint4 a[kMTiles], b[kNTiles / 2];
  };

  __device__ Fragments load(int stage, int chunk) {
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) {
      fragments.a[i] =
          load_fragment<false, kAMnMajor>(a_[stage], Accumulator::first_row(), i, chunk);
    }
#pragma unroll
    for (int i = 0; i < kNTiles / 2; ++i) {
      fragments.b[i] =
          load_fragment<true, kBMnMajor>(b_[stage], Accumulator::first_col(), i, chunk);
    }
    return fragments;
  }

  // Issues a warp's mma.syncs. Odd rows of them go backwards, so that each shares a fragment with
  // the one before it.
  __device__ static void multiply(Accumulator& acc, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < kMTiles * kNTiles; ++i) {
      const int m = i / kNTiles, n = m % 2 ? kNTiles - 1 - i % kNTiles : i % kNTiles;
      const uint4& b = fragments.b[n / 2];
      mma<kType>(acc.values[m][n], fragments.a[m], n % 2 ? b.z : b.x, n % 2 ? b.w : b.y);
    }
  }

  Stage<kTileRows, kAMnMajor> a_[kStages];
  Stage<kTileCols, kBMnMajor> b_[kStages];
};

}  // namespace sgmm::sm80
