// The FP8 decode GEMM: a few tokens with 1x128 scales, times weights with 128x128 scales.
//
// Its time goes into reading the weights, so they get most of shared memory. It swaps A and B: the
// weights are the wgmma's 64 rows, and the tokens are its N, which can be as narrow as 16.
#include "gemm/sm90/operand_map.h"
#include "gemm/sm90/persistent.cuh"
#include "gemm/sm90/swapped_epilogue.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm {
namespace {

using namespace sm90;

template <DType kTokens, DType kWeights>
class Fp8DecodeCta {
  // Memory delivers 256 bytes of a row faster than twice 128, so a stage holds two blocks of 128 of
  // K.
  static constexpr int kBlockK = 128, kBlocks = 2, kStageK = kBlocks * kBlockK;
  static constexpr int kStages = 4, kWarps = 8, kBoxTokens = 16;

 public:
  static constexpr int kWarpgroups = kWarps / 4, kClusterSize = 1, kRows = 64, kCols = 128;
  static constexpr bool kDecode = true, kStepScales = false, kRelaying = false;
  static constexpr int kProducerRegisters = 40;
  using Order = TileOrder<kRows, kCols>;

  static void launch(const Gemm& gemm, cudaStream_t stream) {
    launch_persistent<Fp8DecodeCta>(
        {map_operand(gemm.a, kBlockK, kBoxTokens),
         map_operand(gemm.b, kBlockK, kCols, CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
         {},
         gemm},
        stream);
  }

  __device__ void init() { pipeline_.init(1 + 32, kWarps); }

  __device__ void load_operands(const Params& params, auto& queue) {
    PipelineState<kStages> state;
    queue.for_each([&](const Tile tile) {
      const int rows = kCols + ceil_div(tile.rows, kBoxTokens) * kBoxTokens;
      for (int k = 0; k < tile.k; k += kStageK, state.advance()) {
        Stage& smem = stages_[state.stage];
        Barrier& full = pipeline_.full[state.stage];
        pipeline_.wait_empty(state);
        if (!elect_one()) continue;
        full.arrive_expect_tx(rows * kStageK);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          tma_load_evict_first(smem.weights[block], params.b,
                               {k + block * kBlockK, tile.col, tile.group}, full);
        }
#pragma unroll 1
        for (int token = 0; token < tile.rows; token += kBoxTokens) {
#pragma unroll
          for (int block = 0; block < kBlocks; ++block) {
            tma_load(smem.tokens[block][token], params.a,
                     {k + block * kBlockK, tile.row + token, 0}, full);
          }
        }
      }
    });
  }

  // A scale past a row's end arrives as zero: it meets zero elements, and must not be NaN.
  __device__ void load_scales(const Params& params, auto& queue) {
    const BlockScales &a = params.gemm.a.scales, &b = params.gemm.b.scales;
    const int block = lane_index() % kBlocks;
    PipelineState<kStages> state;
    queue.for_each([&](const Tile tile) {
      const float* token_scales = static_cast<const float*>(a.values) + int64_t{tile.row} * a.cols;
      const float* weight_scales = static_cast<const float*>(b.values) +
                                   (int64_t{tile.group} * b.rows + tile.col / kCols) * b.cols;
      for (int first = 0; first < a.cols; first += kBlocks, state.advance()) {
        const int col = min(first + block, a.cols - 1), bytes = first + block < a.cols ? 4 : 0;
        Scales& scales = scales_[state.stage][block];
        pipeline_.wait_empty(state);
#pragma unroll 1
        for (int token = lane_index() / kBlocks; token < tile.rows; token += 32 / kBlocks) {
          cp_async(scales.tokens + token, token_scales + int64_t{token} * a.cols + col, bytes);
        }
        if (lane_index() < kBlocks) cp_async(&scales.weights, weight_scales + col, bytes);
        pipeline_.full[state.stage].arrive_after_cp_async();
      }
    });
  }

  __device__ void consume(const Params& params, auto& queue, int warp) {
    PipelineState<kStages> state;
    queue.for_each([&](const Tile& tile) {
      const int tokens = warp_uniform(tile.rows);
      if (tokens <= 16) return run<16>(params.gemm, tile, warp, state);
      if (tokens <= 32) return run<32>(params.gemm, tile, warp, state);
      run<64>(params.gemm, tile, warp, state);
    });
  }

 private:
  struct Stage {
    uint8_t weights[kBlocks][kCols / kSlabRows][kBoxBytes];
    uint8_t tokens[kBlocks][kRows][kBoxWidthBytes];
  };

  struct alignas(8) Scales {
    float tokens[kRows], weights;
  };

  template <int kMaxTokens>
  __device__ void run(const Gemm& gemm, const Tile& tile, int warp, PipelineState<kStages>& state) {
    using Op = typename Fp8Wgmma<kWeights, kTokens, kMaxTokens>::Op;
    typename Op::CRegisters acc = {};
#pragma unroll 1
    for (int k = 0; k < gemm.a.k; k += kStageK, state.advance()) {
      const Stage& smem = stages_[state.stage];
      typename Op::CRegisters partial[kBlocks];
      pipeline_.wait_full(state);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kBlocks * kStepsPerBox; ++i) {
        const int block = i / kStepsPerBox, step = i % kStepsPerBox;
        mma<Op>(partial[block], step > 0,
                smem_descriptor<false>(smem.weights[block], warp / 4, step),
                smem_descriptor<false>(smem.tokens[block], 0, step));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        fence_operands(partial[block]);
        promote(acc, partial[block], scales_[state.stage][block]);
      }
      pipeline_.release(state.stage);
    }
    store_swapped(acc, gemm, tile, tile.col + 16 * warp + pair_up_rows(acc), false);
    __syncwarp();
  }

  template <int kCount>
  __device__ static void promote(float (&acc)[kCount], const float (&partial)[kCount],
                                 const Scales& scales) {
    const float* own = scales.tokens + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      acc[i] = fmaf(partial[i], own[i / 4 * 8 + i % 2] * scales.weights, acc[i]);
    }
  }

  Stage stages_[kStages];
  Scales scales_[kStages][kBlocks];
  Pipeline<kStages> pipeline_;
};

}  // namespace

void launch_hopper_fp8_decode(const Gemm& gemm, cudaStream_t stream) {
  with_fp8_format(gemm.a.dtype, [&](auto tokens) {
    with_fp8_format(gemm.b.dtype, [&](auto weights) {
      Fp8DecodeCta<decltype(tokens)::value, weights.value>::launch(gemm, stream);
    });
  });
}

}  // namespace sgmm
