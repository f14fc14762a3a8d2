// What the swapped GEMM's mainloops share. In each step a warp reads its 16 rows of weights,
// converts them in registers, multiplies, and with FP8 tokens promotes.
#pragma once

#include "gemm/sm90/swapped/stages.cuh"
// CuTe has the widths 24, 48 and 160 in a header of their own, which needs the first one.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace sgmm::sm90 {

// The wgmma of shape 64 x kN with A in registers, for E4M3 or bfloat16.
template <DType kType, int kN>
struct FromRegisters;

#define SGMM_FROM_REGISTERS(n)                                                       \
  template <>                                                                        \
  struct FromRegisters<DType::kE4M3, n> {                                            \
    using Op = gmma::MMA_64x##n##x32_F32E4M3E4M3_RS_TN<>;                            \
  };                                                                                 \
  template <>                                                                        \
  struct FromRegisters<DType::kBF16, n> {                                            \
    using Op = gmma::MMA_64x##n##x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K>; \
  };
SGMM_FROM_REGISTERS(8)
SGMM_FROM_REGISTERS(16)
SGMM_FROM_REGISTERS(24)
SGMM_FROM_REGISTERS(32)
SGMM_FROM_REGISTERS(48)
SGMM_FROM_REGISTERS(64)
SGMM_FROM_REGISTERS(96)
SGMM_FROM_REGISTERS(128)
SGMM_FROM_REGISTERS(160)
#undef SGMM_FROM_REGISTERS

// Where a step lies in its chunk, and in its stage.
struct Step {
  int in_chunk, in_stage;
};

// A consumer warp, and its place in the pipelines.
template <class Shape>
struct Consumer {
  using Stages = SwappedStages<Shape>;

  Stages& stages;
  const typename Stages::Buffers* buffers;
  typename Stages::State& state;
  unsigned warp;
  int first_panel;
  // It is read anew for each tile, or every address that derives from it would hold a register.
  unsigned lane = fresh_lane_index();

  // Which of the panels in a stage this warp takes, and which of the tile's that is.
  __device__ int slot() const { return Shape::kPanels == 2 ? warp / kWarpsPerPanel : 0; }
  __device__ int panel() const { return first_panel + slot(); }
  __device__ int first_row() const { return 16 * (warp % kWarpsPerPanel); }
  __device__ typename Stages::Chunk& chunk() const { return stages.chunks[state.chunk.stage]; }

  // Which of the warp's first eight rows this lane reads. In a stage of two steps, neighbouring
  // rows have a step in the same banks, so neighbouring quads take rows that are four apart.
  __device__ static int row_of(unsigned lane) {
    return Shape::kStageSteps == 2 ? lane / 8 + (lane & 4) : lane / 4;
  }
  __device__ int row(int half) const { return first_row() + row_of(lane) + 8 * half; }

  // Gives lane 4g + c the sums of rows g and g + 8, whichever rows it has read.
  template <int kCount>
  __device__ static void sort_rows(float (&acc)[kCount]) {
    if constexpr (Shape::kStageSteps == 2) {
      const int own = fresh_lane_index(), source = (own & 12) * 2 + own / 16 * 4 + own % 4;
#pragma unroll
      for (float& sum : acc) sum = __shfl_sync(kWholeWarp, sum, source);
    }
  }

  // Where the scales of one of the panel's rows start in a chunk.
  __device__ int scales_offset(const SwappedParams& params, const Tile& tile, int row) const {
    return (slot() * kPanelCols + row) * WeightScales::kPitch +
           WeightScales::misalignment(Stages::scales_of(params, tile, panel(), row));
  }
  __device__ const uint8_t* weight_scales(int offset) const {
    return reinterpret_cast<const uint8_t*>(chunk().weight_scales) + offset;
  }

  // Reads the 16 bytes with this `index` in one of the lane's rows, from their swizzled place.
  __device__ uint4 read_weights(int stage, int half, int index) const {
    const int swizzle = row_of(lane) / (128 / Stages::kRowBytes);
    const int at = row(half) * Stages::kRowBytes + (index ^ swizzle) * 16;
    return *reinterpret_cast<const uint4*>(buffers[stage].weights[slot()] + at);
  }

  // Calls `multiply(first_step, steps)` for each chunk of a tile. It does not release the last
  // chunk, from which the epilogue takes the bias.
  __device__ void for_each_chunk(const SwappedParams& params, auto multiply) const {
    for (int first = 0;; first += params.chunk_steps) {
      stages.chunk_pipeline.wait_full(state.chunk);
      multiply(first, warp_uniform(min(params.tokens.steps - first, params.chunk_steps)));
      if (first + params.chunk_steps >= params.tokens.steps) return;
      stages.chunk_pipeline.release(state.chunk.stage);
      state.chunk.advance();
    }
  }

  // Calls `multiply(step)` for each step of a chunk.
  template <int kUnrolled = Shape::kStageSteps>
  __device__ void for_each_step(int steps, auto multiply) const {
#pragma unroll 1
    for (int first = 0; first < steps; first += Shape::kStageSteps, state.step.advance()) {
      stages.step_pipeline.wait_full(state.step);
#pragma unroll kUnrolled
      for (int i = 0; i < Shape::kStageSteps; ++i) {
        if (i == 0 || first + i < steps) multiply(Step{first + i, i});
      }
      stages.step_pipeline.release(state.step.stage);
    }
  }

  // Starts to multiply a step's tokens by a lane's converted weights, for both of its rows.
  template <class Op, int kWords>
  __device__ void start(typename Op::CRegisters& acc, bool accumulate, uint32_t (&rows)[2][kWords],
                        Step step, int first_token = 0) const {
    auto& [upper, lower] = rows;
    // Only the descriptor's address changes, which counts in units of 16 bytes.
    const uint64_t first_box = smem_descriptor<false>(buffers->tokens[0][first_token], 0, 0);
    const uint32_t first = uint32_t(first_box) + state.step.stage * (sizeof(*buffers) / 16);
    fence_operands(upper), fence_operands(lower);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kWords; i += 2) {
      const int box = step.in_stage * Stages::kStepBoxes + i / 2 / kStepsPerBox;
      const uint32_t bytes = box * sizeof(buffers->tokens[0]) + i / 2 % kStepsPerBox * 32;
      mma<Op>(acc, accumulate || i > 0, upper[i], lower[i], upper[i + 1], lower[i + 1],
              first_box >> 32 << 32 | first + bytes / 16);
    }
    cute::warpgroup_commit_batch();
  }

  // The wgmmas read `rows` until they end. Without a later use, ptxas may reuse those registers.
  __device__ static void wait(auto& acc, auto& rows) {
    cute::warpgroup_wait<0>();
    fence_operands(acc), fence_operands(rows[0]), fence_operands(rows[1]);
  }

  // Adds a step's products with E4M3 weights, times the tokens' scales and each row's factor, to
  // the entries of `acc` for tokens `kFirst` up to `kEnd`. It calls `meanwhile` while the wgmmas
  // run.
  template <int kFirst, int kEnd, int kCount>
  __device__ void multiply_and_promote(float (&acc)[kCount], uint32_t (&rows)[2][8], Step step,
                                       float2 factors, auto meanwhile) const {
    constexpr int kTokens = kEnd - kFirst, kEarlyTokens = kTokens <= 96 ? kTokens : 48;
    float partial[kTokens / 2];
    start<typename FromRegisters<DType::kE4M3, kTokens>::Op>(partial, false, rows, step, kFirst);
    meanwhile();
    // As many scales as the registers allow are read before the wait.
    float4 scales[ceil_div(kTokens, 16)];
    const auto* source =
        reinterpret_cast<const float4*>(chunk().token_scales[step.in_chunk] + kFirst);
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, 16); ++i) {
      scales[i] = source[4 * i + lane % 4];
      if (i + 1 == ceil_div(kEarlyTokens, 16)) wait(partial, rows);
    }
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const auto [x, y, z, w] = scales[i / 8];
      const float token_scale = i & 4 ? (i & 1 ? w : z) : (i & 1 ? y : x);
      float& sum = acc[kFirst / 2 + i];
      sum = fmaf(partial[i], token_scale * (i & 2 ? factors.y : factors.x), sum);
    }
    fence_operands(acc);
  }
};

}  // namespace sgmm::sm90
