// The up projection's epilogue: it stores the preactivation, and also applies the activation and
// stores the hidden rows in E4M3, with a block of scales to a tile. After a 16-bit GEMM, whose
// warpgroups all finish together, a separate pass is faster.
//
// A gated activation takes two tiles in turn. The gate's stays in the warp's staging buffer until
// the matching tile of the up half has been multiplied.
#pragma once

#include "common/activations.cuh"
#include "common/scale_formulas.cuh"
#include "gemm/sm90/store_epilogue.cuh"
#include "pipeline/ldmatrix.cuh"

namespace sgmm::sm90 {

template <class Shape>
class ActivationEpilogue : public StoreEpilogue<Shape> {
  using Base = StoreEpilogue<Shape>;
  using typename Base::Accumulator, typename Base::Staged;
  static_assert(Shape::kSlabsEach == 1 && Shape::kCols == 128);
  static constexpr DType kOut = DType::kBF16;
  static constexpr int kPairs = Shape::kCols / 4;

 public:
  using typename Base::Buffers, typename Base::Unsent;

  __device__ Unsent finish(Accumulator (&acc)[1], Buffers& buffers, const Gemm& gemm,
                           const Tile& tile, int warp, PipelineState<1>& at) {
    this->apply_scales_and_bias(acc, gemm, warp, at);
    const int first_row = Shape::first_row(warp, 0), col = uniform(tile.col);
    const Span rows{uniform(tile.out_row) + first_row,
                    uniform(tile.col < gemm.b.rows ? tile.rows : 0) - first_row};
    if (rows.size <= 0) return {};
    Staged& staged = buffers.staged[warp][0];
    const bool gated = gemm.hidden.activation.gated, is_up = gated && col >= gemm.b.rows / 2;
    const bool boxed = rows.size >= Base::kWarpRows;
    if (gemm.out && !boxed) Base::template store_masked<kOut>(acc[0], gemm, rows, col);
    Base::drain();
    if (gated && !is_up) {
      Base::template write_to_smem<kOut>(acc[0], staged);
    } else {
      uint32_t hidden[kPairs];
      with_function(gemm.hidden.activation, [&](auto function) {
        gated ? stage_and_activate<true>(hidden, acc[0], staged, function)
              : stage_and_activate<false>(hidden, acc[0], staged, function);
      });
      store_quantized(hidden, gemm, rows, is_up ? col - gemm.b.rows / 2 : col);
    }
    __syncwarp();
    return {gemm.out && boxed, rows.start, col};
  }

 private:
  // Stages `acc` in place of the gate, and leaves the activation in `hidden`. Inputs and results
  // are rounded as a separate pass over the stored preactivation would see them.
  template <bool kGated, class Function>
  __device__ static void stage_and_activate(uint32_t (&hidden)[kPairs], const Accumulator& acc,
                                            Staged& staged, Function function) {
#pragma unroll
    for (int first = 0; first < kPairs; first += 4) {
      const auto pair = [&](int i) {
        return downcast_pair<kOut>(acc[2 * (first + i)], acc[2 * (first + i) + 1]);
      };
      const uint4 own{pair(0), pair(1), pair(2), pair(3)};
      const uint4 gate = kGated ? ldmatrix(Base::staged_address(staged, 2 * first)) : own;
      stmatrix(Base::staged_address(staged, 2 * first), own);
      const auto activate = [&](uint32_t gates, uint32_t ups) {
        const float2 x = upcast_pair<kOut>(gates), up = upcast_pair<kOut>(ups);
        const auto value = [&](float x, float up) {
          return kGated ? function(x).value * clip_up(function, up).value : function(x).value;
        };
        return downcast_pair<kOut>(value(x.x, up.x), value(x.y, up.y));
      };
      hidden[first] = activate(gate.x, own.x);
      hidden[first + 1] = activate(gate.y, own.y);
      hidden[first + 2] = activate(gate.z, own.z);
      hidden[first + 3] = activate(gate.w, own.w);
    }
  }

  __device__ static void store_quantized(const uint32_t (&hidden)[kPairs], const Gemm& gemm,
                                         Span rows, int col) {
    const int pitch = gemm.tiled_cols();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Two<kOut> largest{hidden[half]};
#pragma unroll
      for (int i = 2 + half; i < kPairs; i += 2) largest = largest.larger_magnitudes({hidden[i]});
      float amax = largest.amax();
      amax = larger(amax, __shfl_xor_sync(kWholeWarp, amax, 1));
      amax = larger(amax, __shfl_xor_sync(kWholeWarp, amax, 2));
      const Scale scale = power_of_two_scale(amax, DType::kE4M3, DType::kF32);
      const int row = lane_index() / 4 + 8 * half;
      const int64_t first = int64_t{rows.start + row} * pitch + col;
      if (row < rows.size && lane_index() % 4 == 0) gemm.hidden.scales[first / 128] = scale.bits;
#pragma unroll
      for (int eight = 0; eight < Shape::kCols / 8; eight += 4) {
        const auto codes = [&](int j) {
          const float2 pair = upcast_pair<kOut>(hidden[2 * (eight + j) + half]);
          return quantize_pair<DType::kE4M3>(pair, scale.inverse);
        };
        const uint2 run = transpose_in_quad(codes(0) | codes(1) << 16, codes(2) | codes(3) << 16);
        if (row >= rows.size) continue;
        reinterpret_cast<uint2*>(gemm.hidden.data + first)[eight + lane_index() % 4] = run;
      }
    }
  }

  // Transposes 4 x 4 half-words among four lanes, which gives each eight neighbouring columns.
  __device__ static uint2 transpose_in_quad(uint32_t low, uint32_t high) {
    const bool far = lane_index() & 2, odd = lane_index() & 1;
    const uint32_t traded = __shfl_xor_sync(kWholeWarp, far ? low : high, 2);
    const uint32_t near_lane = far ? traded : low, far_lane = far ? high : traded;
    const uint32_t kept = __byte_perm(near_lane, far_lane, odd ? 0x7632 : 0x5410);
    const uint32_t given = __byte_perm(near_lane, far_lane, odd ? 0x5410 : 0x7632);
    const uint32_t taken = __shfl_xor_sync(kWholeWarp, given, 1);
    return {__byte_perm(kept, taken, odd ? 0x1054 : 0x5410),
            __byte_perm(kept, taken, odd ? 0x3276 : 0x7632)};
  }
};

}  // namespace sgmm::sm90
