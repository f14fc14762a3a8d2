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

// With `kRagged`, the width need only be a multiple of 32, so each half's last tile may be
// narrower.
template <class Shape, bool kRagged = false>
class ActivationEpilogue : public StoreEpilogue<Shape> {
  using Base = StoreEpilogue<Shape>;
  using typename Base::Accumulator, typename Base::Staged;
  static_assert(Shape::kSlabsEach <= 2 && Shape::kCols == 128);
  static constexpr DType kOut = DType::kBF16;
  static constexpr int kPairs = Shape::kCols / 4;

 public:
  using typename Base::Buffers, typename Base::PendingStore;

  __device__ PendingStore finish(Accumulator (&acc)[Shape::kSlabsEach], Buffers& buffers,
                                 const Gemm& gemm, const Tile& tile, int warp,
                                 PipelineState<1>& state) {
    this->apply_scales_and_bias(acc, gemm, warp, state);
    const int live_rows = warp_uniform(tile.col < gemm.b.rows ? tile.rows : 0);
    PendingStore pending{0, warp_uniform(tile.out_row) + Shape::first_row(warp, 0),
                         warp_uniform(tile.col)};
    // Each slab takes its turn in `acc[0]`, or the code of every activation would stand twice.
#pragma unroll 1
    for (int own_slab = 0; own_slab < Shape::kSlabsEach; ++own_slab) {
      const Span rows{pending.row + Shape::first_row(0, own_slab),
                      live_rows - Shape::first_row(warp, own_slab)};
      if (rows.size <= 0) break;
      pending.slabs += finish_slab(acc[0], buffers.staged[warp][own_slab], gemm, rows, pending.col);
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; ++i) acc[0][i] = acc[Shape::kSlabsEach - 1][i];
    }
    __syncwarp();
    return pending;
  }

 private:
  // Returns whether TMA has yet to store the staged preactivation.
  __device__ static bool finish_slab(const Accumulator& acc, Staged& staged, const Gemm& gemm,
                                     Span rows, int col) {
    const bool gated = gemm.hidden.activation.gated, is_up = gated && col >= gemm.b.rows / 2;
    const int hidden_col = is_up ? col - gemm.b.rows / 2 : col;
    const int cols = kRagged ? gemm.tiled_cols() - hidden_col : Shape::kCols;
    const bool by_tma = rows.size >= Base::kWarpRows && cols >= Shape::kCols;
    if (gemm.out && !by_tma) Base::template store_masked<kOut>(acc, gemm, rows, col, cols);
    Base::wait_for_stores();
    if (gated && !is_up) {
      Base::template write_to_smem<kOut>(acc, staged);
    } else {
      uint32_t hidden[kPairs];
      with_function(gemm.hidden.activation, [&](auto function) {
        gated ? stage_and_activate<true>(hidden, acc, staged, function)
              : stage_and_activate<false>(hidden, acc, staged, function);
      });
      if (cols < Shape::kCols) {
#pragma unroll
        for (int i = 0; i < kPairs; ++i) hidden[i] = i / 2 * 8 < cols ? hidden[i] : 0;
      }
      store_quantized(hidden, gemm, rows, hidden_col, cols);
    }
    return gemm.out && by_tma;
  }

  // Writes `acc` to the staging buffer, after reading the gate half from there, and leaves the
  // activation in `hidden`. Inputs and results are rounded to bfloat16, so that the bits equal
  // those of a separate pass over the stored preactivation.
  template <bool kGated, class Function>
  __device__ static void stage_and_activate(uint32_t (&hidden)[kPairs], const Accumulator& acc,
                                            Staged& staged, Function function) {
    const int lane = fresh_lane_index();
#pragma unroll
    for (int first = 0; first < kPairs; first += 4) {
      const auto pair = [&](int i) {
        return downcast_pair<kOut>(acc[2 * (first + i)], acc[2 * (first + i) + 1]);
      };
      const uint4 rounded{pair(0), pair(1), pair(2), pair(3)};
      const uint4 gate = kGated ? ldmatrix(Base::staged_address(staged, 2 * first, lane)) : rounded;
      stmatrix(Base::staged_address(staged, 2 * first, lane), rounded);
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
                                         Span rows, int col, int cols) {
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
      const int lane = fresh_lane_index(), row = lane / 4 + 8 * half;
      const int64_t first = int64_t{rows.start + row} * pitch + col;
      const int64_t block =
          kRagged ? int64_t{rows.start + row} * ceil_div(pitch, 128) + col / 128 : first / 128;
      if (row < rows.size && lane % 4 == 0) gemm.hidden.scales[block] = scale.bits;
#pragma unroll
      for (int n = 0; n < Shape::kCols / 8; n += 4) {
        const auto codes = [&](int j) {
          const float2 pair = upcast_pair<kOut>(hidden[2 * (n + j) + half]);
          return quantize_pair<DType::kE4M3>(pair, scale.inverse);
        };
        const uint2 vector =
            transpose_in_quad(codes(0) | codes(1) << 16, codes(2) | codes(3) << 16);
        if (row >= rows.size || 8 * n >= cols) continue;
        reinterpret_cast<uint2*>(gemm.hidden.data + first)[n + lane % 4] = vector;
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
