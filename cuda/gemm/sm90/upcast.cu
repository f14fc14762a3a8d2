// bfloat16 tokens times MX or NVFP4 weights, for which Hopper has no tensor cores.
//
// Only the left operand of an instruction can come from registers, where widening is cheap. So this
// kernel computes the transposed tile, weights times tokens, which also lets a group with few
// tokens take a narrow instruction.
#include "gemm/sm90/operand_map.h"
#include "gemm/sm90/persistent.cuh"
#include "gemm/sm90/swapped_epilogue.cuh"
#include "gemm/sm90/token_order.cuh"
#include "gemm/sm90/upcast_weights.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm {
namespace {

using namespace sm90;

// `kFewTokens` gives the tokens' room to more stages, and has a warp reorder the tokens so that
// FP4 widens in fewer instructions. That warp could not keep up with many.
template <DType kElement, DType kScale, bool kFewTokens = false>
class WideningBlock {
  static_assert(!kFewTokens || kElement == DType::kE2M1);
  using Row = WeightRow<kElement, kScale, kFewTokens>;
  static constexpr int kDepth = Row::kDepth;
  static constexpr int kStages = kFewTokens ? 8 : kElement == DType::kE2M1 ? 4 : 3;
  static constexpr int kWarps = 16, kBoxTokens = 32, kBoxDepth = kBoxWidthBytes / 2;
  static constexpr int kScalesPerStage = kDepth / Row::kBlock;
  // A chunk is eight words of each row's scales, less the three bytes by which a row may be out of
  // line. A ninth word spreads the banks.
  static constexpr int kChunks = 3, kChunkWords = 8, kChunkPitch = 4 * (kChunkWords + 1);
  static constexpr int kChunkStages = (4 * kChunkWords - 3) / kScalesPerStage;
  static constexpr int kChunkDepth = kChunkStages * kDepth;

 public:
  static constexpr int kWarpgroups = kWarps / 4, kClusterBlocks = 1;
  static constexpr int kRows = kFewTokens ? 32 : 128, kCols = 256;
  static constexpr bool kDecoding = kFewTokens;
  static constexpr bool kStepScales = false;

  static void launch(const Product& product, cudaStream_t stream) {
    launch_persistent<WideningBlock>({map_operand(product.a, kBoxWidthBytes, kBoxTokens),
                                      map_operand(product.b, Row::kBytes, kCols),
                                      {},
                                      product},
                                     stream);
  }

  __device__ void init() {
    stage_ring_.init(1, kWarps);
    scale_ring_.init(32, kWarps);
    for (Barrier& reordered : reordered_) reordered.init(32);
  }

  __device__ void load_operands(const Params& params, auto& queue) {
    Cursor<kStages> at;
    queue.for_each([&](const Tile tile) {
      const int boxes = 2 * ceil_div(tile.rows, kBoxTokens);
      for (int depth = 0; depth < tile.depth; depth += kDepth, at.advance()) {
        Stage& stage = stages_[at.slot];
        Barrier& filled = stage_ring_.filled[at.slot];
        stage_ring_.wait_freed(at);
        if (!elect_one()) continue;
        filled.arrive_expecting(sizeof(stage.weights) + boxes * kBoxTokens * kBoxWidthBytes);
        load_box(stage.weights, params.b, {depth / kDepth * Row::kBytes, tile.col, tile.group},
                 filled);
#pragma unroll 1
        for (int box = 0; box < boxes; ++box) {
          const int token = box / 2 * kBoxTokens;
          load_box(stage.tokens[box % 2][token], params.a,
                   {depth + box % 2 * kBoxDepth, tile.row + token, 0}, filled);
        }
      }
    });
  }

  // Bytes past a row's end arrive as zeros: they meet zero elements, and must not be NaN.
  __device__ void load_words(const Params& params, auto& queue) {
    const Product& product = params.product;
    const BlockScales& scales = product.b.scales;
    constexpr int kRowsAtOnce = 32 / kChunkWords;
    const int own_row = lane_index() / kChunkWords, own_byte = lane_index() % kChunkWords * 4;
    Cursor<kChunks> at;
    queue.for_each([&](const Tile& tile) {
      const int rows = min(scales.rows - tile.col, kCols) - own_row;
      const int64_t row_start = first_scale(product, tile, own_row);
      for (int first = 0; first < scales.cols; first += kChunkStages * kScalesPerStage) {
        // A lane's rows are four apart, so all are out of line by the same amount.
        const int from = first + own_byte - (row_start & 3);
        const int bytes = min(max(scales.cols - from, 0), 4);
        const uint8_t* source = static_cast<const uint8_t*>(scales.values) + (row_start & ~3) +
                                (bytes ? first + own_byte : 0);
        uint8_t* target = &scales_[at.slot][own_row * kChunkPitch + own_byte];
        scale_ring_.wait_freed(at);
#pragma unroll 8
        for (int row = 0; row < rows; row += kRowsAtOnce) {
          copy_async(target + row * kChunkPitch, source + int64_t{row} * scales.cols, bytes);
        }
        scale_ring_.filled[at.slot].arrive_after_copies();
        at.advance();
      }
    });
  }

  __device__ void reorder(auto& queue)
    requires kFewTokens
  {
    Cursor<kStages> at;
    queue.for_each([&](const Tile tile) {
      for (int depth = 0; depth < tile.depth; depth += kDepth, at.advance()) {
        stage_ring_.wait_filled(at);
        reorder_tokens(stages_[at.slot].tokens, tile.rows);
        fence_async_proxy();
        reordered_[at.slot].arrive();
      }
    });
  }

  __device__ void multiply(const Params& params, auto& queue, int warp) {
    constexpr auto kMajor = gmma::Major::K;
    Positions at;
    queue.for_each([&](const Tile& tile) {
      const int tokens = uniform(tile.rows);
      if (tokens <= 16) {
        run<gmma::MMA_64x16x16_F32BF16BF16_RS<kMajor, kMajor>>(params.product, tile, warp, at);
      } else if (kFewTokens || tokens <= 32) {
        run<gmma::MMA_64x32x16_F32BF16BF16_RS<kMajor, kMajor>>(params.product, tile, warp, at);
      } else if (tokens <= 64) {
        run<gmma::MMA_64x64x16_F32BF16BF16_RS<kMajor, kMajor>>(params.product, tile, warp, at);
      } else {
        run<gmma::MMA_64x128x16_F32BF16BF16_RS<kMajor, kMajor>>(params.product, tile, warp, at);
      }
    });
  }

 private:
  struct Stage {
    uint8_t tokens[kDepth / kBoxDepth][kRows][kBoxWidthBytes];
    uint8_t weights[kCols * Row::kBytes];
  };

  struct Positions {
    Cursor<kStages> stage;
    Cursor<kChunks> chunk;
  };

  __device__ static int64_t first_scale(const Product& product, const Tile& tile, int row) {
    return (int64_t{tile.group} * product.b.scales.rows + tile.col + row) * product.b.scales.cols;
  }

  // A lane's two weight rows are neighbours, so that its results make one store. Half the lanes
  // take them in reverse, to spread the banks.
  __device__ static int first_weight_row(int warp) { return 16 * warp + lane_index() / 4 * 2; }
  __device__ static int reversed() { return (lane_index() / 16 ^ lane_index() / 4) & 1; }

  template <class Op>
  __device__ void run(const Product& product, const Tile& tile, int warp, Positions& at) {
    typename Op::CRegisters sums = {};
    const int rows[] = {first_weight_row(warp) + reversed(),
                        first_weight_row(warp) + 1 - reversed()};
    const Row weights[] = {Row(rows[0]), Row(rows[1])};
    const int misalignments[] = {int(first_scale(product, tile, rows[0]) & 3),
                                 int(first_scale(product, tile, rows[1]) & 3)};
    pin(sums);
    for (int left = product.a.depth; left > 0; left -= kChunkDepth, at.chunk.advance()) {
      const uint8_t* scales[] = {&scales_[at.chunk.slot][kChunkPitch * rows[0] + misalignments[0]],
                                 &scales_[at.chunk.slot][kChunkPitch * rows[1] + misalignments[1]]};
      scale_ring_.wait_filled(at.chunk);
#pragma unroll 1
      for (int depth = min(left, kChunkDepth); depth > 0; depth -= kDepth, at.stage.advance()) {
        (kFewTokens ? reordered_ : stage_ring_.filled)[at.stage.slot].wait(at.stage.lap);
        multiply_stage<Op>(sums, stages_[at.stage.slot], weights, scales);
        stage_ring_.release(at.stage.slot);
        scales[0] += kScalesPerStage;
        scales[1] += kScalesPerStage;
      }
      scale_ring_.release(at.chunk.slot);
    }
    pin(sums);
    store_transposed(sums, product, tile, tile.col + first_weight_row(warp), reversed());
  }

  // Warps may take different branches here, so no product may be started in one.
  template <int kBatch>
  __device__ static void widen_batch(uint32_t (&pairs)[kBatch][2][4], const Stage& stage, int first,
                                     const Row (&weights)[2], const uint8_t* const (&scales)[2]) {
    const auto widen = [&](auto folding) {
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        weights[i % 2].template widen<folding.value>(stage.weights, scales[i % 2], first + i / 2,
                                                     pairs[i / 2][i % 2]);
      }
    };
    // The test pays only where one batch is the whole stage.
    if constexpr (Row::kMayFold && kBatch == kScalesPerStage) {
      uint32_t largest = 0;
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        largest = max(largest, Row::scale_of(scales[i % 2], i / 2, 0));
      }
      if (__all_sync(kWholeWarp, largest <= Row::kLargestFolding)) return widen(std::true_type());
    }
    widen(std::false_type());
  }

  // Each batch of weights is widened while the previous batch's products run. None stays in flight
  // at the end, since ptxas would then serialise them all.
  template <class Op>
  __device__ static void multiply_stage(typename Op::CRegisters& sums, const Stage& stage,
                                        const Row (&weights)[2],
                                        const uint8_t* const (&scales)[2]) {
    constexpr int kBatch = sizeof(sums) <= 128 ? 4 : 1;  // steps of 32, as registers allow
#pragma unroll
    for (int first = 0; first < kDepth / 32; first += kBatch) {
      uint32_t pairs[kBatch][2][4];
      widen_batch(pairs, stage, first, weights, scales);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const auto& [upper, lower] = pairs[i / 2];
        const int near = i % 2 * 2, far = near + 1, instruction = 2 * first + i;
        mma<Op>(sums, true, upper[near], lower[near], upper[far], lower[far],
                describe<false>(stage.tokens[instruction / kStepsPerBox], 0,
                                instruction % kStepsPerBox));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
    }
    cute::warpgroup_wait<0>();
  }

  Stage stages_[kStages];
  uint8_t scales_[kChunks][kCols * kChunkPitch];
  Ring<kStages> stage_ring_;
  Barrier reordered_[kStages];
  Ring<kChunks> scale_ring_;
};

}  // namespace

void launch_hopper_fp4_decoding(const Product& product, cudaStream_t stream) {
  if (product.b.scales.dtype == DType::kE4M3) {
    return WideningBlock<DType::kE2M1, DType::kE4M3, true>::launch(product, stream);
  }
  WideningBlock<DType::kE2M1, DType::kE8M0, true>::launch(product, stream);
}

void launch_hopper_widening(const Product& product, cudaStream_t stream) {
  if (product.b.scales.dtype == DType::kE4M3) {
    WideningBlock<DType::kE2M1, DType::kE4M3>::launch(product, stream);
  } else if (product.b.dtype == DType::kE2M1) {
    WideningBlock<DType::kE2M1, DType::kE8M0>::launch(product, stream);
  } else if (product.b.dtype == DType::kE4M3) {
    WideningBlock<DType::kE4M3, DType::kE8M0>::launch(product, stream);
  } else {
    WideningBlock<DType::kE5M2, DType::kE8M0>::launch(product, stream);
  }
}

}  // namespace sgmm
