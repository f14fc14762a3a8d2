// The stages of a 16-bit wgrad whose `b` is gathered from the tokens. K runs over the sorted rows,
// so each stage takes 64 other tokens, and a box has a row for each.
//
// A warpgroup gathers with cp.async, and TMA loads `a`. The CTAs of a cluster share `a`, so
// gathering that would take a copy between them, which makes the GEMM a quarter slower.
#pragma once

#include "gemm/sm90/gather_indices.cuh"
#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class Shape, class Instruction>
class GatheredWgradStages : public Stages<Shape, Instruction, Scaling::kNone> {
  using Base = Stages<Shape, Instruction, Scaling::kNone>;
  static constexpr int kStageK = Base::kStageK, kBoxCols = kBoxWidthBytes / 2, kGatherers = 4;
  // A warp gathers four rows of a box at a time, eight lanes to a row.
  static constexpr int kRowsPerWarp = kStageK / kGatherers, kRowsPerLane = kRowsPerWarp / 4;

 public:
  using typename Base::Buffers, typename Base::State;

  static constexpr int kConverterRegisters = 56;

  static CUtensorMap map_b(const Gemm&, int) { return {}; }

  __device__ void init() {
    Base::init(1);
    for (Barrier& gathered : gathered_) gathered.init(kGatherers * 32);
  }

  __device__ void load(Buffers* buffers, const Params& params, const Tile tile, State& state) {
#pragma unroll 1
    for (int k = 0; k < tile.k; k += kStageK, state.advance()) {
      Barrier& full = this->pipeline_.full[state.stage];
      this->pipeline_.wait_empty(state);
      if (!elect_one()) continue;
      full.arrive_expect_tx(ceil_div(tile.rows, kSlabRows) * kBoxBytes);
      Base::load_a(buffers[state.stage], params, tile, k, full, 0);
    }
  }

  // There are no scales, so this warp is free to run ahead.
  __device__ static void load_scales(Buffers*, const Params& params, const Tile& tile, State&) {
    prefetch_indices(params.gemm.b.gather, {tile.k_start, tile.k});
  }

  // Gathers one warp's rows of `b`, swizzled as TMA would.
  __device__ void convert(Buffers* buffers, const Gemm& gemm, const Tile tile, State& state) {
    if (tile.k == 0) return;
    const Operand& b = gemm.b;
    const unsigned lane = fresh_lane_index(), warp = threadIdx.x / 32 % kGatherers;
    const int chunk = lane % 8, first_row = warp * kRowsPerWarp + lane / 8;
    const int offset = first_row * kBoxWidthBytes + (chunk ^ lane / 8) * 16;
    const int col = tile.col + 8 * chunk;
    const auto gather = [&](const Tokens& tokens, int k) {
      // The addresses come before the wait, so that a stage is refilled as soon as it is free.
      const uint16_t* sources[kRowsPerLane];
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        const bool exists = row_in_group(tile, k, first_row + 4 * i) >= k &&
                            tokens.of_row[i] < unsigned(b.gather.source_rows);
        sources[i] = exists ? static_cast<const uint16_t*>(b.data) + col +
                                  uint64_t{tokens.of_row[i]} * unsigned(b.rows)
                            : nullptr;
        asm volatile("" : "+l"(sources[i]));
      }
      this->pipeline_.wait_empty(state);
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
#pragma unroll
        for (int box = 0; box < Shape::kCols / kBoxCols; ++box) {
          cp_async_16(&buffers[state.stage].b[box][(offset ^ i % 2 * 64) + 4 * i * kBoxWidthBytes],
                      sources[i] + box * kBoxCols, sources[i] && col + box * kBoxCols < b.rows);
        }
      }
      gathered_[state.stage].arrive_after_cp_async();
      state.advance();
    };
    // Each step's tokens are read two steps ahead, into the registers that its turn has just freed.
    Tokens even = tokens_at(b.gather, tile, 0, first_row);
    Tokens odd = tokens_at(b.gather, tile, kStageK, first_row);
#pragma unroll 1
    for (int k = 0; k < tile.k; k += 2 * kStageK) {
      gather(even, k);
      if (k + kStageK >= tile.k) break;
      even = tokens_at(b.gather, tile, k + 2 * kStageK, first_row);
      gather(odd, k + kStageK);
      odd = tokens_at(b.gather, tile, k + 3 * kStageK, first_row);
    }
  }

  __device__ void relay(Buffers*, const Gemm&, const Tile& tile, State& state) {
    Base::publish(gathered_, Base::steps_of(tile), state);
  }

 private:
  struct Tokens {
    unsigned of_row[kRowsPerLane];
  };

  // Which of the group's rows lies in row `row` of the stage at `k`. TMA puts a partial last step
  // at the end of its box (see `Stages::map`). The rows before it, which come out below `k`, are
  // zeros.
  __device__ static int row_in_group(const Tile& tile, int k, int row) {
    return min(tile.k - kStageK, k) + row;
  }

  __device__ static Tokens tokens_at(const Gather& gather, const Tile& tile, int k, int first_row) {
    Tokens tokens;
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      tokens.of_row[i] =
          __ldg(gather.rows + tile.k_start + max(row_in_group(tile, k, first_row + 4 * i), 0));
    }
    return tokens;
  }

  Barrier gathered_[Shape::kStages];
};

}  // namespace sgmm::sm90
