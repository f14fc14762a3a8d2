// A few FP8 tokens, scaled by 1x128 blocks, times FP8 weights scaled by 128x128 blocks.
//
// The call is a stream of weights, so they get most of shared memory. Like the widening kernel,
// this one computes the transposed tile, with an instruction as narrow as the group.
#include "gemm/sm90/operand_map.h"
#include "gemm/sm90/persistent.cuh"
#include "gemm/sm90/swapped_epilogue.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm {
namespace {

using namespace sm90;

// The instructions are for up to 16, 32 and 64 tokens.
template <class Narrow, class Middle, class Wide>
class DecodingBlock {
  // Memory delivers 256 bytes of a row faster than twice 128, so a stage has two blocks of scales.
  static constexpr int kBlockDepth = 128, kBlocks = 2, kDepth = kBlocks * kBlockDepth;
  static constexpr int kStages = 4, kWarps = 8, kBoxTokens = 16;

 public:
  static constexpr int kWarpgroups = kWarps / 4, kClusterBlocks = 1, kRows = 64, kCols = 128;
  static constexpr bool kDecoding = true, kStepScales = false;

  static void launch(const Product& product, cudaStream_t stream) {
    launch_persistent<DecodingBlock>(
        {map_operand(product.a, kBlockDepth, kBoxTokens),
         map_operand(product.b, kBlockDepth, kCols, CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
         {},
         product},
        stream);
  }

  __device__ void init() { ring_.init(1 + 32, kWarps); }

  __device__ void load_operands(const Params& params, auto& queue) {
    Cursor<kStages> at;
    queue.for_each([&](const Tile tile) {
      const int lines = kCols + ceil_div(tile.rows, kBoxTokens) * kBoxTokens;
      for (int depth = 0; depth < tile.depth; depth += kDepth, at.advance()) {
        Stage& stage = stages_[at.slot];
        Barrier& filled = ring_.filled[at.slot];
        ring_.wait_freed(at);
        if (!elect_one()) continue;
        filled.arrive_expecting(lines * kDepth);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          load_box<Reuse::kNone>(stage.weights[block], params.b,
                                 {depth + block * kBlockDepth, tile.col, tile.group}, filled);
        }
#pragma unroll 1
        for (int token = 0; token < tile.rows; token += kBoxTokens) {
#pragma unroll
          for (int block = 0; block < kBlocks; ++block) {
            load_box(stage.tokens[block][token], params.a,
                     {depth + block * kBlockDepth, tile.row + token, 0}, filled);
          }
        }
      }
    });
  }

  // A scale past a row's end arrives as zero: it meets zero elements, and must not be NaN.
  __device__ void load_words(const Params& params, auto& queue) {
    const BlockScales &a = params.product.a.scales, &b = params.product.b.scales;
    const int block = lane_index() % kBlocks;
    Cursor<kStages> at;
    queue.for_each([&](const Tile tile) {
      const float* of_tokens = static_cast<const float*>(a.values) + int64_t{tile.row} * a.cols;
      const float* of_weights = static_cast<const float*>(b.values) +
                                (int64_t{tile.group} * b.rows + tile.col / kCols) * b.cols;
      for (int first = 0; first < a.cols; first += kBlocks, at.advance()) {
        const int col = min(first + block, a.cols - 1), bytes = first + block < a.cols ? 4 : 0;
        Scales& scales = scales_[at.slot][block];
        ring_.wait_freed(at);
#pragma unroll 1
        for (int token = lane_index() / kBlocks; token < tile.rows; token += 32 / kBlocks) {
          copy_async(scales.tokens + token, of_tokens + int64_t{token} * a.cols + col, bytes);
        }
        if (lane_index() < kBlocks) copy_async(&scales.weights, of_weights + col, bytes);
        ring_.filled[at.slot].arrive_after_copies();
      }
    });
  }

  __device__ void multiply(const Params& params, auto& queue, int warp) {
    Cursor<kStages> at;
    queue.for_each([&](const Tile& tile) {
      const int tokens = uniform(tile.rows);
      if (tokens <= 16) return run<Narrow>(params.product, tile, warp, at);
      if (tokens <= 32) return run<Middle>(params.product, tile, warp, at);
      run<Wide>(params.product, tile, warp, at);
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

  template <class Op>
  __device__ void run(const Product& product, const Tile& tile, int warp, Cursor<kStages>& at) {
    typename Op::CRegisters sums = {};
#pragma unroll 1
    for (int depth = 0; depth < product.a.depth; depth += kDepth, at.advance()) {
      const Stage& stage = stages_[at.slot];
      typename Op::CRegisters partial[kBlocks];
      ring_.wait_filled(at);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kBlocks * kStepsPerBox; ++i) {
        const int block = i / kStepsPerBox, step = i % kStepsPerBox;
        mma<Op>(partial[block], step > 0, describe<false>(stage.weights[block], warp / 4, step),
                describe<false>(stage.tokens[block], 0, step));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        pin(partial[block]);
        promote(sums, partial[block], scales_[at.slot][block]);
      }
      ring_.release(at.slot);
    }
    store_transposed(sums, product, tile, tile.col + 16 * warp + pair_up_rows(sums), false);
    __syncwarp();
  }

  template <int kCount>
  __device__ static void promote(float (&sums)[kCount], const float (&partial)[kCount],
                                 const Scales& scales) {
    const float* own = scales.tokens + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = fmaf(partial[i], own[i / 4 * 8 + i % 2] * scales.weights, sums[i]);
    }
  }

  // A lane's two rows are eight apart. Trades one with the next row's lane, so that they are
  // neighbours, and returns the first.
  template <int kCount>
  __device__ static int pair_up_rows(float (&sums)[kCount]) {
    const int row = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      float &upper = sums[i / 2 * 4 + i % 2], &lower = sums[i / 2 * 4 + i % 2 + 2];
      const float traded = __shfl_xor_sync(kWholeWarp, row % 2 ? upper : lower, 4);
      upper = row % 2 ? traded : upper;
      lower = row % 2 ? lower : traded;
    }
    return row % 2 ? row + 7 : row;
  }

  Stage stages_[kStages];
  Scales scales_[kStages][kBlocks];
  Ring<kStages> ring_;
};

}  // namespace

void launch_hopper_fp8_decoding(const Product& product, cudaStream_t stream) {
#define SGMM_LAUNCH(weights, tokens)                               \
  DecodingBlock<gmma::MMA_64x16x32_F32##weights##tokens##_SS_TN<>, \
                gmma::MMA_64x32x32_F32##weights##tokens##_SS_TN<>, \
                gmma::MMA_64x64x32_F32##weights##tokens##_SS_TN<>>::launch(product, stream)
  const bool tokens_are_e4m3 = product.a.dtype == DType::kE4M3;
  if (product.b.dtype == DType::kE4M3) {
    return tokens_are_e4m3 ? SGMM_LAUNCH(E4M3, E4M3) : SGMM_LAUNCH(E4M3, E5M2);
  }
  tokens_are_e4m3 ? SGMM_LAUNCH(E5M2, E4M3) : SGMM_LAUNCH(E5M2, E5M2);
#undef SGMM_LAUNCH
}

}  // namespace sgmm
