// The mainloop of 16-bit operands: a cp.async pipeline with one barrier for each stage, and
// fragments that load while the previous ones multiply.
#pragma once

#include "gemm/sm80/boxes.cuh"
#include "gemm/sm80/sums.cuh"

namespace sgmm::sm80 {

template <DType kType, bool kAMnMajor, bool kBMnMajor>
class PlainMainloop {
  // Loops are unrolled over the four phases of 128 of K, and each phase has its own stage.
  static constexpr int kStages = 4, kStageK = kTile / kStages, kTileCols = 256;

  template <int kRows, bool kMnMajor>
  using Pieces =
      std::conditional_t<kMnMajor, MnMajorPieces<kRows, kStageK>, KMajorPieces<kRows, 16, kStageK>>;
  template <int kRows, bool kMnMajor>
  using Stage = Box<kMnMajor ? kStageK : kRows, 2 * (kMnMajor ? kRows : kStageK)>;

 public:
  using Sums = PlainSums<kTileCols>;

  __device__ void run(Sums& sums, const Gemm& gemm, const Tile& tile, int pair) {
    Pieces<kTileRows, kAMnMajor> a(gemm.a, tile.a, gemm.plane_pairs.a[pair]);
    Pieces<kTileCols, kBMnMajor> b(gemm.b, tile.b, gemm.plane_pairs.b[pair]);
    const auto fetch = [&](int phase) {
      a.fetch(a_[phase], phase);
      b.fetch(b_[phase], phase);
      cp_async_commit();
    };
#pragma unroll
    for (int phase = 0; phase < kStages - 1; ++phase) fetch(phase);
    cp_async_wait<kStages - 2>();
    __syncthreads();
    Fragments near = load(0, 0);
#pragma unroll 1
    for (int k_left = uniform(tile.a.ks.size);; k_left -= kTile) {
#pragma unroll
      for (int phase = 0; phase < kStages; ++phase) {
        if (phase * kStageK >= k_left) return;
        const Fragments far = load(phase, 2);
        fetch((phase + kStages - 1) % kStages);
        multiply(sums, near);
        cp_async_wait<kStages - 2>();
        __syncthreads();
        near = load((phase + 1) % kStages, 0);
        multiply(sums, far);
      }
    }
  }

 private:
  static constexpr int kDown = Sums::kRows / 16, kAcross = Sums::kCols / 8;  // a warp's mma.syncs

  struct Fragments {
    uint4 a[kDown], b[kAcross / 2];
  };

  __device__ Fragments load(int phase, int chunk) {
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      fragments.a[i] = load_fragment<false, kAMnMajor>(a_[phase], Sums::first_row(), i, chunk);
    }
#pragma unroll
    for (int i = 0; i < kAcross / 2; ++i) {
      fragments.b[i] = load_fragment<true, kBMnMajor>(b_[phase], Sums::first_col(), i, chunk);
    }
    return fragments;
  }

  __device__ static void multiply(Sums& sums, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      const int down = i / kAcross, across = down % 2 ? kAcross - 1 - i % kAcross : i % kAcross;
      const uint4& b = fragments.b[across / 2];
      mma<kType>(sums.values[down][across], fragments.a[down], across % 2 ? b.z : b.x,
                 across % 2 ? b.w : b.y);
    }
  }

  Stage<kTileRows, kAMnMajor> a_[kStages];
  Stage<kTileCols, kBMnMajor> b_[kStages];
};

}  // namespace sgmm::sm80
