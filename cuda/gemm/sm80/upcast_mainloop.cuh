// The mainloop for quantized operands. It swaps A and B: `b`, the weights, is the A of mma.sync.
// Each warp upcasts its own 32 rows of `b` straight into fragments, and multiplies them by all rows
// of `a`, which lie in shared memory as bfloat16.
#pragma once

#include "gemm/sm80/a_loaders.cuh"
#include "gemm/sm80/accumulators.cuh"

namespace sgmm::sm80 {

// The loop goes through K in whole blocks of 128, each two steps. Scales past the end of K read as
// 1, so one more `rescale` after the last block turns the accumulator into the true sum (see
// gemm/block_scales.cuh).
template <class A, DType kElement, DType kScale, int kBlockK>
class UpcastMainloop {
 public:
  using Accumulator = SwappedAccumulator;

  __device__ void run(Accumulator& acc, const Gemm& gemm, const Tile& tile, int plane_pair) {
    A a(gemm.a, tile.a, gemm.plane_pairs.a[plane_pair]);
    B b(gemm.b, tile.b);
    Fragments first_slice;
    const auto upcast_a = [&](int substep) {
      a.fill_stage(a_, substep);
      a.fetch_ahead(a_, substep);
    };
    const auto upcast_b = [&](int substep) {
      b.advance(b_, substep);
      first_slice = upcast(b, 0);
      b.fetch(b_, substep);
    };
    const int rows = warp_uniform(tile.a.rows.size);
    // Two warps share a tensor core, and take turns: one upcasts before it multiplies, one after.
    const bool multiplies_first = warp_uniform(threadIdx.x) >= kThreads / 2;

    a.begin_stage(a_, 0);
#pragma unroll
    for (int substep = 0; substep < 2; ++substep) {
      a.fetch_ahead(a_, substep);
      b.fetch(b_, substep);
      cp_async_commit();
    }
    cp_async_wait<1>();
    upcast_a(0);
    if (multiplies_first) upcast_b(0);
    cp_async_commit();
#pragma unroll 1
    for (int k_left = warp_uniform(tile.a.ks.size);; k_left -= kTile) {
#pragma unroll
      for (int substep = 0; substep < 2; ++substep) {
        cp_async_wait<1>();
        __syncthreads();
        a.begin_stage(a_, 1 - substep);
        if (!multiplies_first) {
          upcast_a(1 - substep);
          upcast_b(substep);
        }
        rescale(acc, b, substep, 0);
        if (substep == 0 && k_left <= 0) return;
        multiply(acc, first_slice, substep, 0, rows);
        rescale(acc, b, substep, 1);
        multiply(acc, upcast(b, 1), substep, 1, rows);
        if (multiplies_first) {
          upcast_a(1 - substep);
          upcast_b(1 - substep);
        }
        cp_async_commit();
      }
    }
  }

 private:
  using B = UpcastLoader<Accumulator::kTileCols, ThreadRows::kAdjacent, kElement, kScale, kBlockK>;

  // A slice of each of this lane's four rows of `b`.
  struct Fragments {
    uint4 rows[4];
  };

  __device__ static Fragments upcast(const B& b, int slice) {
    return {b.upcast(0, slice), b.upcast(1, slice), b.upcast(2, slice), b.upcast(3, slice)};
  }

  __device__ void multiply(Accumulator& acc, const Fragments& b, int substep, int slice, int rows) {
    // Two tiles of eight rows are interleaved, so that no mma.sync waits for the one just before
    // it.
    constexpr int kNTilesAtOnce = 2;
#pragma unroll
    for (int first = 0; first < kTileRows / 8; first += kNTilesAtOnce) {
      // These branches also keep ptxas from moving loads so far ahead that it must spill.
      if (first > 0 && 8 * first % 32 == 0 && 8 * first >= rows) break;
      uint4 a[kNTilesAtOnce];
#pragma unroll
      for (int i = 0; i < kNTilesAtOnce; ++i) {
        a[i] = *a_.stages[substep].at(lane_index() / 4, B::chunk(slice), 8 * (first + i));
      }
#pragma unroll
      for (int i = 0; i < 4 * kNTilesAtOnce; ++i) {
        const int n = i % kNTilesAtOnce, half = i / kNTilesAtOnce % 2;
        const uint4 &upper = b.rows[2 * half], &lower = b.rows[2 * half + 1];
        float (&fragment)[4] = acc.values[first + n][half];
        if (i < 2 * kNTilesAtOnce) {
          mma<DType::kBF16>(fragment, {upper.x, lower.x, upper.y, lower.y}, a[n].x, a[n].y);
        } else {
          mma<DType::kBF16>(fragment, {upper.z, lower.z, upper.w, lower.w}, a[n].z, a[n].w);
        }
      }
    }
  }

  // Rescales the accumulator if a block with another residual begins at this slice. Scales that are
  // powers of two all have the residual 1, and skip the multiplications.
  __device__ void rescale(Accumulator& acc, const B& b, int substep, int slice) const {
    if (!B::Scales::may_rescale(substep, slice)) return;
    bool needed = b.scales().needs_rescale(slice);
    if constexpr (A::kRescales) {
      const float4 four = reinterpret_cast<const float4*>(a_.rescales)[lane_index()];
      needed |= (four.x != 1.f) | (four.y != 1.f) | (four.z != 1.f) | (four.w != 1.f);
    }
    if (!__any_sync(kWholeWarp, needed)) return;
    float b_factors[4];
#pragma unroll
    for (int vector = 0; vector < 4; ++vector)
      b_factors[vector] = b.scales().rescale(vector, slice);
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      const int n = i / 8, vector = i / 2 % 4, row = i % 2;
      float& value = acc.values[n][vector / 2][vector % 2 * 2 + row];
      if constexpr (A::kRescales) value *= a_.rescales[8 * n + lane_index() % 4 * 2 + row];
      value *= b_factors[vector];
    }
  }

  A::Shared a_;
  B::RawStages b_;
};

}  // namespace sgmm::sm80
