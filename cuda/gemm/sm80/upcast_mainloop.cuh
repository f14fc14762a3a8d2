// The mainloop of quantized operands. It swaps A and B: a warp multiplies all rows of `a`, which
// lie in shared memory as bfloat16, by its own 32 rows of `b`, which it upcasts straight into
// fragments.
#pragma once

#include "gemm/sm80/row_boxes.cuh"
#include "gemm/sm80/sums.cuh"

namespace sgmm::sm80 {

// It takes whole blocks of 128 of K, after the last of which the unit returns to 1.
template <class A, DType kElement, DType kScale, int kBlockK>
class UpcastMainloop {
 public:
  using Sums = SwappedSums;

  __device__ void run(Sums& sums, const Gemm& gemm, const Tile& tile, int pair) {
    A a(gemm.a, tile.a, gemm.plane_pairs.a[pair]);
    B b(gemm.b, tile.b);
    Fragments near;
    const auto upcast_a = [&](int phase) {
      a.fill_box(a_, phase);
      a.fetch_ahead(a_, phase);
    };
    const auto upcast_b = [&](int phase) {
      b.advance(b_, phase);
      near = upcast(b, 0);
      b.fetch(b_, phase);
    };
    const int rows = uniform(tile.a.rows.size);
    // Two warps share a tensor core, and take turns: one upcasts before it multiplies, one after.
    const bool multiplies_first = uniform(threadIdx.x) >= kThreads / 2;

    a.begin_box(a_, 0);
#pragma unroll
    for (int phase = 0; phase < 2; ++phase) {
      a.fetch_ahead(a_, phase);
      b.fetch(b_, phase);
      cp_async_commit();
    }
    cp_async_wait<1>();
    upcast_a(0);
    if (multiplies_first) upcast_b(0);
    cp_async_commit();
#pragma unroll 1
    for (int k_left = uniform(tile.a.ks.size);; k_left -= kTile) {
#pragma unroll
      for (int phase = 0; phase < 2; ++phase) {
        cp_async_wait<1>();
        __syncthreads();
        a.begin_box(a_, 1 - phase);
        if (!multiplies_first) {
          upcast_a(1 - phase);
          upcast_b(phase);
        }
        change_unit(sums, b, phase, 0);
        if (phase == 0 && k_left <= 0) return;
        multiply(sums, near, phase, 0, rows);
        change_unit(sums, b, phase, 1);
        multiply(sums, upcast(b, 1), phase, 1, rows);
        if (multiplies_first) {
          upcast_a(1 - phase);
          upcast_b(1 - phase);
        }
        cp_async_commit();
      }
    }
  }

 private:
  using B = UpcastFeed<Sums::kTileCols, PieceRows::kAdjacent, kElement, kScale, kBlockK>;

  // A slice of each of this lane's four rows of `b`.
  struct Fragments {
    uint4 rows[4];
  };

  __device__ static Fragments upcast(const B& b, int slice) {
    return {b.upcast(0, slice), b.upcast(1, slice), b.upcast(2, slice), b.upcast(3, slice)};
  }

  __device__ void multiply(Sums& sums, const Fragments& b, int phase, int slice, int rows) {
    constexpr int kAtOnce = 2;  // eights of rows, so that an mma.sync need not wait for the last
#pragma unroll
    for (int first = 0; first < kTileRows / 8; first += kAtOnce) {
      // These branches also keep ptxas from moving loads so far ahead that it must spill.
      if (first > 0 && 8 * first % 32 == 0 && 8 * first >= rows) break;
      uint4 a[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        a[i] = *a_.boxes[phase].at(lane_index() / 4, B::chunk(slice), 8 * (first + i));
      }
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        const int eight = i % kAtOnce, half = i / kAtOnce % 2;
        const uint4 &upper = b.rows[2 * half], &lower = b.rows[2 * half + 1];
        float (&acc)[4] = sums.values[first + eight][half];
        if (i < 2 * kAtOnce) {
          mma<DType::kBF16>(acc, {upper.x, lower.x, upper.y, lower.y}, a[eight].x, a[eight].y);
        } else {
          mma<DType::kBF16>(acc, {upper.z, lower.z, upper.w, lower.w}, a[eight].z, a[eight].w);
        }
      }
    }
  }

  // Scales that are powers of two never change it.
  __device__ void change_unit(Sums& sums, const B& b, int phase, int slice) const {
    if (!B::Scales::may_change_unit(phase, slice)) return;
    bool changes = b.scales().changes_unit(slice);
    if constexpr (A::kHasUnits) {
      const float4 four = reinterpret_cast<const float4*>(a_.unit_changes)[lane_index()];
      changes |= (four.x != 1.f) | (four.y != 1.f) | (four.z != 1.f) | (four.w != 1.f);
    }
    if (!__any_sync(kWholeWarp, changes)) return;
    float of_b[4];
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) of_b[piece] = b.scales().change(piece, slice);
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      const int eight = i / 8, piece = i / 2 % 4, row = i % 2;
      float& sum = sums.values[eight][piece / 2][piece % 2 * 2 + row];
      if constexpr (A::kHasUnits) sum *= a_.unit_changes[8 * eight + lane_index() % 4 * 2 + row];
      sum *= of_b[piece];
    }
  }

  A::Shared a_;
  B::Landed b_;
};

}  // namespace sgmm::sm80
