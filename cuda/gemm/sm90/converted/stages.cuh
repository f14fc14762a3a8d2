// Stages whose weights are stored in another format than the tensor cores take.
//
// A converter warpgroup expands the weights where TMA put them. Each of its warps owns a quarter of
// a stage's `b`, 32 rows of 128 bytes. The stored rows are shorter, and arrive at the start of that
// quarter, so the warp reads them all before it writes. The consumers see ordinary stages, so every
// epilogue works. A tile has 256 rows, which gives the converters the time of 16 wgmmas a stage.
#pragma once

#include "gemm/sm90/converted/order.cuh"
#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

// Reads a scale a whole step before its use. ptxas would move a weak load down to that use. It
// might load a predicated one into a spare register and wait there to move it, so callers clamp
// their addresses instead. L2 fetches 256 bytes around the scale.
template <int kBits>
__device__ uint32_t load_scale(const void* global) {
  uint32_t bits;
#define SGMM_LOAD_SCALE(type) \
  asm volatile("ld.relaxed.cta.global.L2::256B." type " %0, [%1];" : "=r"(bits) : "l"(global))
  if constexpr (kBits == 8) SGMM_LOAD_SCALE("u8");
  if constexpr (kBits == 16) SGMM_LOAD_SCALE("u16");
  if constexpr (kBits == 32) SGMM_LOAD_SCALE("u32");
#undef SGMM_LOAD_SCALE
  return bits;
}

// A subclass adds `load_scales`, which calls `load_weights` for each stage, and `convert`. That
// waits on `arrived_`, rewrites the stage's `b`, and arrives on `converted_`.
template <class Instruction, Scaling kScaling>
class ConvertedStages : public Stages<FourSlabs, Instruction, kScaling> {
  using Base = Stages<FourSlabs, Instruction, kScaling>;

 public:
  using typename Base::Buffers, typename Base::State;
  using Order = PanelOrder<FourSlabs>;
  static constexpr int kConverters = 4, kRowsPerConverter = 32;

  static CUtensorMap map_b(const Gemm& gemm, int half) {
    return map_operand(Base::half_of_b(gemm, half), bytes_of(gemm.b.dtype, Base::kStageK),
                       kRowsPerConverter);
  }

  __device__ void init() {
    Base::init(1);
    for (Barrier& arrived : arrived_) arrived.init(1);
    for (Barrier& converted : converted_) converted.init(32 * kConverters);
  }

  __device__ static int steps_of(const Tile& tile) {
    return warp_uniform(ceil_div(tile.k, Base::kStageK) * tile.passes);
  }

  // Loads a tile's tokens, once for each pass.
  __device__ void load(Buffers* buffers, const StageParams& params, const Tile tile, State& state) {
    const bool shares_rows = Order::shares_rows(params.gemm, tile);
#pragma unroll 1
    for (int pass = 0; pass < tile.passes; ++pass) {
#pragma unroll 1
      for (int k = 0; k < tile.k; k += Base::kStageK, state.advance()) {
        Barrier& full = this->pipeline_.full[state.stage];
        this->pipeline_.wait_empty(state);
        if (!elect_one()) continue;
        full.arrive_expect_tx(ceil_div(tile.rows, kSlabRows) * kBoxBytes);
        shares_rows ? Base::load_a(buffers[state.stage], params, tile, k, full, 0)
                    : Base::load_own_rows(buffers[state.stage], params.a, tile, k, full);
      }
    }
    Base::load_low_rank(buffers, params, tile, state, [] {}, shares_rows);
  }

  // A converter that fenced its own writes would also wait for its next scales.
  __device__ void relay(Buffers*, const Gemm& gemm, const Tile& tile, State& state) {
    Base::publish(converted_, steps_of(tile) + Base::low_rank_steps(gemm), state);
  }

 protected:
  __device__ static uint8_t* quarter_of(Buffers& smem, int converter) {
    return smem.b[0] + converter * kRowsPerConverter * kBoxWidthBytes;
  }

  // Loads the stored weights of the stage at `k`, for the tile whose first column is `col`. One
  // thread calls it.
  __device__ void load_weights(Buffers& smem, const Params& params, int group, int col, int k,
                               int stage) {
    const Gemm& gemm = params.gemm;
    const int shift = bits_of(gemm.b.dtype) == 4, half = gemm.b.rows / 2;
    arrived_[stage].arrive_expect_tx(FourSlabs::kCols * Base::kStageK >> shift);
#pragma unroll
    for (int i = 0; i < kConverters; ++i) {
      const int own = col + i * kRowsPerConverter;
      const bool is_second = gemm.halves == Halves::kBAlongN && own >= half;
      const int3 at =
          Instruction::kBMnMajor
              ? int3{(col + i / 2 * kSlabRows) >> shift, k + i % 2 * kRowsPerConverter, group}
              : int3{k >> shift, is_second ? own - half : own, group};
      tma_load(quarter_of(smem, i), is_second ? params.second_half : params.b, at, arrived_[stage]);
    }
  }

  // The stages of a low-rank addend have no weights and no scales, but their barriers count the
  // warp that loads those, and the converters.
  __device__ void skip_low_rank(const Gemm& gemm, State& state) {
#pragma unroll 1
    for (int steps = Base::low_rank_steps(gemm); steps > 0; --steps, state.advance()) {
      this->pipeline_.wait_empty(state);
      if (!elect_one()) continue;
      arrived_[state.stage].arrive();
      if (Base::Scales::kPresent) this->pipeline_.full[state.stage].arrive();
    }
  }

  __device__ void pass_low_rank(const Gemm& gemm, State& state) {
#pragma unroll 1
    for (int steps = Base::low_rank_steps(gemm); steps > 0; --steps, state.advance()) {
      arrived_[state.stage].wait(state.phase);
      converted_[state.stage].arrive();
    }
  }

  Barrier arrived_[FourSlabs::kStages], converted_[FourSlabs::kStages];
};

}  // namespace sgmm::sm90
