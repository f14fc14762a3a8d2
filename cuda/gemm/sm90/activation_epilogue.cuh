// The up projection's epilogue. It stores the preactivation, applies the activation, and stores the
// hidden rows in E4M3. A tile is 128 columns wide, so each of its rows is one scale block. 16-bit
// GEMMs do not use it: their warpgroups all finish together, and a separate pass is faster.
//
// A gated activation takes two tiles in turn. The gate half's tile stays in the warp's staging
// buffer until the matching tile of the up half has been multiplied.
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
  using typename Base::Buffers, typename Base::PendingStore;

  __device__ PendingStore finish(Accumulator (&acc)[1], Buffers& buffers, const Gemm& gemm,
                                 const Tile& tile, int warp, PipelineState<1>& state) {
    this->apply_scales_and_bias(acc, gemm, warp, state);
    const int first_row = Shape::first_row(warp, 0), col = warp_uniform(tile.col);
    const Span rows{warp_uniform(tile.out_row) + first_row,
                    warp_uniform(tile.col < gemm.b.rows ? tile.rows : 0) - first_row};
    if (rows.size <= 0) return {};
    Staged& staged = buffers.staged[warp][0];
    const bool gated = gemm.hidden.activation.gated, is_up = gated && col >= gemm.b.rows / 2;
    const bool by_tma = rows.size >= Base::kWarpRows;
    if (gemm.out && !by_tma) Base::template store_masked<kOut>(acc[0], gemm, rows, col);
    Base::wait_for_stores();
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
    return {gemm.out && by_tma, rows.start, col};
  }

 private:
  // Writes `acc` to the staging buffer, after reading the gate half from there, and leaves the
  // activation in `hidden`. Inputs and results are rounded to bfloat16, so that the bits equal
  // those of a separate pass over the stored preactivation.
  template <bool kGated, class Function>
  __device__ static void stage_and_activate(uint32_t (&hidden)[kPairs], const Accumulator& acc,
                                            Staged& staged, Function function) {
#pragma unroll
    for (int first = 0; first < kPairs; first += 4) {
      const auto pair = [&](int i) {
        return downcast_pair<kOut>(acc[2 * (first + i)], acc[2 * (first + i) + 1]);
      };
      const uint4 rounded{pair(0), pair(1), pair(2), pair(3)};
      const uint4 gate = kGated ? ldmatrix(Base::staged_address(staged, 2 * first)) : rounded;
      stmatrix(Base::staged_address(staged, 2 * first), rounded);
      const auto activate = [&](uint32_t gate_pair, uint32_t up_pair) {
        const float2 x = upcast_pair<kOut>(gate_pair), up = upcast_pair<kOut>(up_pair);
        const auto value = [&](float x, float up) {
          return kGated ? function(x).value * clip_up(function, up).value : function(x).value;
        };
        return downcast_pair<kOut>(value(x.x, up.x), value(x.y, up.y));
      };
      hidden[first] = activate(gate.x, rounded.x);
      hidden[first + 1] = activate(gate.y, rounded.y);
      hidden[first + 2] = activate(gate.z, rounded.z);
      hidden[first + 3] = activate(gate.w, rounded.w);
    }
  }

  // Quantizes and stores a lane's two rows. Four neighbouring lanes (a quad) hold each row's 128
  // columns.
  __device__ static void store_quantized(const uint32_t (&hidden)[kPairs], const Gemm& gemm,
                                         Span rows, int col) {
    const int pitch = gemm.tiled_cols();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vec2<kOut> largest{hidden[half]};
#pragma unroll
      for (int i = 2 + half; i < kPairs; i += 2) largest = largest.larger_magnitudes({hidden[i]});
      float amax = largest.amax();
      amax = max_nan(amax, __shfl_xor_sync(kWholeWarp, amax, 1));
      amax = max_nan(amax, __shfl_xor_sync(kWholeWarp, amax, 2));
      const Scale scale = power_of_two_scale(amax, DType::kE4M3, DType::kF32);
      const int row = lane_index() / 4 + 8 * half;
      const int64_t first = int64_t{rows.start + row} * pitch + col;
      if (row < rows.size && lane_index() % 4 == 0) gemm.hidden.scales[first / 128] = scale.bits;
#pragma unroll
      for (int n = 0; n < Shape::kCols / 8; n += 4) {
        const auto codes = [&](int j) {
          const float2 pair = upcast_pair<kOut>(hidden[2 * (n + j) + half]);
          return quantize_pair<DType::kE4M3>(pair, scale.inverse);
        };
        const uint2 vector =
            transpose_in_quad(codes(0) | codes(1) << 16, codes(2) | codes(3) << 16);
        if (row >= rows.size) continue;
        reinterpret_cast<uint2*>(gemm.hidden.data + first)[n + lane_index() % 4] = vector;
      }
    }
  }

  // Lane t of a quad enters with columns 2t and 2t + 1 of four groups of eight columns, as pairs of
  // FP8 codes. It leaves with all eight columns of group t, which it can store at once.
  __device__ static uint2 transpose_in_quad(uint32_t low, uint32_t high) {
    const bool high_lane = lane_index() & 2, odd = lane_index() & 1;
    const uint32_t traded = __shfl_xor_sync(kWholeWarp, high_lane ? low : high, 2);
    const uint32_t from_low_lane = high_lane ? traded : low,
                   from_high_lane = high_lane ? high : traded;
    const uint32_t kept = __byte_perm(from_low_lane, from_high_lane, odd ? 0x7632 : 0x5410);
    const uint32_t given = __byte_perm(from_low_lane, from_high_lane, odd ? 0x5410 : 0x7632);
    const uint32_t taken = __shfl_xor_sync(kWholeWarp, given, 1);
    return {__byte_perm(kept, taken, odd ? 0x1054 : 0x5410),
            __byte_perm(kept, taken, odd ? 0x3276 : 0x7632)};
  }
};

}  // namespace sgmm::sm90
