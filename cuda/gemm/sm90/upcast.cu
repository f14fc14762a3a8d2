// The GEMM of bfloat16 tokens and FP8, FP4 or INT4 weights. Hopper has no instruction for such a
// pair, so the weights are upcast to bfloat16 in registers.
//
// Only a wgmma's A can come from registers, so the kernel swaps A and B. The tokens are then the
// wgmma's N, which is 16 to 128 wide, as the group needs.
#include "gemm/block_scales.cuh"
#include "gemm/sm90/operand_map.h"
#include "gemm/sm90/persistent.cuh"
#include "gemm/sm90/scale_chunks.cuh"
#include "gemm/sm90/swapped_epilogue.cuh"
#include "gemm/sm90/token_order.cuh"
#include "gemm/sm90/upcast_weights.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm {
namespace {

using namespace sm90;

// With `kDecodeTile`, a tile has at most 32 tokens, which leaves shared memory for more stages. The
// relay warp then reorders the tokens, so that FP4 upcasts in fewer instructions. That warp could
// not keep up with more tokens.
template <DType kElement, DType kScale, int kBlock, bool kDecodeTile = false>
class UpcastCta {
  static_assert(!kDecodeTile || kElement == DType::kE2M1);
  using Row = WeightRow<kElement, kScale, kBlock, kDecodeTile>;
  static constexpr int kStageK = Row::kStageK;
  static constexpr int kStages = kDecodeTile ? 8 : bits_of(kElement) == 4 ? 4 : 3;
  static constexpr int kWarps = 16, kBoxTokens = 32, kBoxK = kBoxWidthBytes / 2;
  static constexpr int kScaleBytesPerStage = bytes_of(kScale, kStageK / kBlock);
  // Scales of 8 or 16 bits have a pipeline of their own, in chunks.
  using Chunk = ScaleChunk<4, 8, 36>;
  static constexpr int kChunks = 3, kChunkStages = Chunk::kBytes / kScaleBytesPerStage;
  static constexpr int kChunkK = kChunkStages * kStageK;
  // Float32 scales of 128 x 128 blocks travel with their stage instead. They are split into a power
  // of two and a residual, as gemm/block_scales.cuh explains.
  static constexpr bool kWideScales = kScale == DType::kF32;

 public:
  static constexpr int kWarpgroups = kWarps / 4, kClusterSize = 1;
  static constexpr int kRows = kDecodeTile ? 32 : 128, kCols = 256;
  static constexpr bool kDecode = kDecodeTile;
  static constexpr bool kStepScales = false, kRelaying = kDecodeTile;
  static constexpr int kProducerRegisters = kRelaying ? 64 : 32;
  using Order = TileOrder<kRows, kCols>;

  static void launch(const Gemm& gemm, cudaStream_t stream) {
    launch_persistent<UpcastCta>({map_operand(gemm.a, kBoxWidthBytes, kBoxTokens),
                                  map_operand(gemm.b, Row::kBytes, kCols),
                                  {},
                                  gemm},
                                 stream);
  }

  __device__ void init() {
    stage_pipeline_.init(kWideScales ? 1 + 32 : 1, kWarps);
    scale_pipeline_.init(32, kWarps);
    for (Barrier& reordered : reordered_) reordered.init(32);
  }

  __device__ void load_operands(const Params& params, auto& queue) {
    PipelineState<kStages> state;
    queue.for_each([&](const Tile tile) {
      const int boxes = 2 * ceil_div(tile.rows, kBoxTokens);
      for (int k = 0; k < tile.k; k += kStageK, state.advance()) {
        Stage& smem = stages_[state.stage];
        Barrier& full = stage_pipeline_.full[state.stage];
        stage_pipeline_.wait_empty(state);
        if (!elect_one()) continue;
        full.arrive_expect_tx(sizeof(smem.weights) + boxes * kBoxTokens * kBoxWidthBytes);
        tma_load(smem.weights, params.b, {k / kStageK * Row::kBytes, tile.col, tile.group}, full);
#pragma unroll 1
        for (int box = 0; box < boxes; ++box) {
          const int token = box / 2 * kBoxTokens;
          tma_load(smem.tokens[box % 2][token], params.a,
                   {k + box % 2 * kBoxK, tile.row + token, 0}, full);
        }
      }
    });
  }

  __device__ void load_scales(const Params& params, auto& queue)
    requires kWideScales
  {
    const BlockScales& scales = params.gemm.b.scales;
    PipelineState<kStages> state;
    queue.for_each([&](const Tile& tile) {
      const int block = min(tile.col / kStageK + lane_index() % 2, scales.rows - 1);
      const float* scale_row = static_cast<const float*>(scales.values) +
                               (int64_t{tile.group} * scales.rows + block) * scales.cols;
      const auto scale = [&](int step) {
        return split_scale(step < scales.cols ? scale_row[step] : 1.f);
      };
      SplitScale current = scale(0);
#pragma unroll 1
      for (int step = 1, steps = ceil_div(tile.k, kStageK); step <= steps;
           ++step, state.advance()) {
        const SplitScale next = scale(step);
        stage_pipeline_.wait_empty(state);
        if (lane_index() < 2) {
          wide_scales_[state.stage][lane_index()] = {
              current.power_of_two, rescale_factor(current.residual, next.residual)};
        }
        stage_pipeline_.full[state.stage].arrive();
        current = next;
      }
    });
  }

  __device__ void load_scales(const Params& params, auto& queue)
    requires(!kWideScales)
  {
    const Gemm& gemm = params.gemm;
    const BlockScales& scales = gemm.b.scales;
    const int row_bytes = scales.cols * bytes_of(kScale, 1);
    PipelineState<kChunks> state;
    queue.for_each([&](const Tile& tile) {
      for (int first = 0; first < row_bytes; first += kChunkStages * kScaleBytesPerStage) {
        scale_pipeline_.wait_empty(state);
        Chunk::copy<8>(scales_[state.stage], first_scale(gemm, tile, 0),
                       min(scales.rows - tile.col, kCols), row_bytes, first);
        scale_pipeline_.full[state.stage].arrive_after_cp_async();
        state.advance();
      }
    });
  }

  __device__ void relay(const Params&, auto& queue)
    requires kDecodeTile
  {
    PipelineState<kStages> state;
    queue.for_each([&](const Tile tile) {
      for (int k = 0; k < tile.k; k += kStageK, state.advance()) {
        stage_pipeline_.wait_full(state);
        reorder_tokens(stages_[state.stage].tokens, tile.rows);
        fence_async_proxy();
        reordered_[state.stage].arrive();
      }
    });
  }

  __device__ void consume(const Params& params, auto& queue, int warp) {
    constexpr auto kMajor = gmma::Major::K;
    States state;
    queue.for_each([&](const Tile& tile) {
      const int tokens = warp_uniform(tile.rows);
      if (tokens <= 16) {
        run<gmma::MMA_64x16x16_F32BF16BF16_RS<kMajor, kMajor>>(params.gemm, tile, warp, state);
      } else if (kDecodeTile || tokens <= 32) {
        run<gmma::MMA_64x32x16_F32BF16BF16_RS<kMajor, kMajor>>(params.gemm, tile, warp, state);
      } else if (tokens <= 64) {
        run<gmma::MMA_64x64x16_F32BF16BF16_RS<kMajor, kMajor>>(params.gemm, tile, warp, state);
      } else {
        run<gmma::MMA_64x128x16_F32BF16BF16_RS<kMajor, kMajor>>(params.gemm, tile, warp, state);
      }
    });
  }

 private:
  struct Stage {
    uint8_t tokens[kStageK / kBoxK][kRows][kBoxWidthBytes];
    uint8_t weights[kCols * Row::kBytes];
  };

  struct WideScale {
    uint32_t power_of_two;
    float rescale;  // multiplies the accumulator after this stage
  };

  struct States {
    PipelineState<kStages> operands;
    PipelineState<kChunks> chunk;
  };

  __device__ static const uint8_t* first_scale(const Gemm& gemm, const Tile& tile, int row) {
    return scales_of_row<kScale>(gemm.b.scales, tile.group, tile.col + row);
  }

  // A lane's two weight rows are neighbours, so that its two results for a token make one store.
  // Half of the lanes take them in reverse order, which avoids bank conflicts.
  __device__ static int first_weight_row(int warp) { return 16 * warp + lane_index() / 4 * 2; }
  __device__ static int reversed() { return (lane_index() / 16 ^ lane_index() / 4) & 1; }

  template <class Op>
  __device__ void run(const Gemm& gemm, const Tile& tile, int warp, States& state) {
    typename Op::CRegisters acc = {};
    const int rows[] = {first_weight_row(warp) + reversed(),
                        first_weight_row(warp) + 1 - reversed()};
    const Row weights[] = {Row(rows[0]), Row(rows[1])};
    fence_operands(acc);
    if constexpr (kWideScales) {
      multiply_blocks<Op>(acc, gemm, weights, warp, state.operands);
    } else {
      multiply_chunks<Op>(acc, gemm, tile, weights, rows, state);
    }
    fence_operands(acc);
    store_swapped(acc, gemm, tile, tile.col + first_weight_row(warp), reversed());
  }

  template <class Op>
  __device__ void multiply_blocks(typename Op::CRegisters& acc, const Gemm& gemm,
                                  const Row (&weights)[2], int warp,
                                  PipelineState<kStages>& state) {
#pragma unroll 1
    for (int k = gemm.a.k; k > 0; k -= kStageK, state.advance()) {
      stage_pipeline_.wait_full(state);
      const WideScale scale = wide_scales_[state.stage][warp / (kWarps / 2)];
      const auto* power_of_two = reinterpret_cast<const uint8_t*>(&scale.power_of_two);
      multiply_stage<Op>(acc, stages_[state.stage], weights, {power_of_two, power_of_two});
      stage_pipeline_.release(state.stage);
      if (__all_sync(kWholeWarp, scale.rescale == 1.f)) continue;
#pragma unroll
      for (int i = 0; i < sizeof(acc) / 4; ++i) acc[i] *= scale.rescale;
      fence_operands(acc);
    }
  }

  template <class Op>
  __device__ void multiply_chunks(typename Op::CRegisters& acc, const Gemm& gemm, const Tile& tile,
                                  const Row (&weights)[2], const int (&rows)[2], States& state) {
    const int misalignments[] = {Chunk::misalignment(first_scale(gemm, tile, rows[0])),
                                 Chunk::misalignment(first_scale(gemm, tile, rows[1]))};
    for (int left = gemm.a.k; left > 0; left -= kChunkK, state.chunk.advance()) {
      const uint8_t* scales[] = {
          &scales_[state.chunk.stage][Chunk::kPitch * rows[0] + misalignments[0]],
          &scales_[state.chunk.stage][Chunk::kPitch * rows[1] + misalignments[1]]};
      scale_pipeline_.wait_full(state.chunk);
#pragma unroll 1
      for (int k = min(left, kChunkK); k > 0; k -= kStageK, state.operands.advance()) {
        (kDecodeTile ? reordered_ : stage_pipeline_.full)[state.operands.stage].wait(
            state.operands.phase);
        multiply_stage<Op>(acc, stages_[state.operands.stage], weights, scales);
        stage_pipeline_.release(state.operands.stage);
        scales[0] += kScaleBytesPerStage;
        scales[1] += kScaleBytesPerStage;
      }
      scale_pipeline_.release(state.chunk.stage);
    }
  }

  // Upcasts `kBatch` steps of weights. Warps may take different branches here, so no wgmma may be
  // issued in one.
  template <int kBatch>
  __device__ static void upcast_batch(uint32_t (&pairs)[kBatch][2][4], const Stage& smem, int first,
                                      const Row (&weights)[2], const uint8_t* const (&scales)[2]) {
    const auto upcast = [&](auto folding) {
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        weights[i % 2].template upcast<folding.value>(smem.weights, scales[i % 2], first + i / 2,
                                                      pairs[i / 2][i % 2]);
      }
    };
    // Testing whether the scales can fold pays off only where one batch is the whole stage.
    if constexpr (Row::kMayFold && kBatch == kScaleBytesPerStage) {
      uint32_t largest = 0;
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        largest = max(largest, Row::scale_of(scales[i % 2], i / 2, 0));
      }
      if (__all_sync(kWholeWarp, largest <= kLargestFolding)) return upcast(std::true_type());
    }
    upcast(std::false_type());
  }

  // Multiplies one stage, upcasting each batch of weights while the previous batch's wgmmas run.
  // None stays in flight at the end, since ptxas would then serialise them all.
  template <class Op>
  __device__ static void multiply_stage(typename Op::CRegisters& acc, const Stage& smem,
                                        const Row (&weights)[2],
                                        const uint8_t* const (&scales)[2]) {
    constexpr int kBatch = sizeof(acc) <= 128 ? 4 : 1;  // steps of 32, as registers allow
#pragma unroll
    for (int first = 0; first < kStageK / 32; first += kBatch) {
      uint32_t pairs[kBatch][2][4];
      upcast_batch(pairs, smem, first, weights, scales);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const auto& [upper, lower] = pairs[i / 2];
        const int low = i % 2 * 2, high = low + 1, instruction = 2 * first + i;
        mma<Op>(acc, true, upper[low], lower[low], upper[high], lower[high],
                smem_descriptor<false>(smem.tokens[instruction / kStepsPerBox], 0,
                                       instruction % kStepsPerBox));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
    }
    cute::warpgroup_wait<0>();
  }

  Stage stages_[kStages];
  uint8_t scales_[kChunks][kCols * Chunk::kPitch];
  Pipeline<kStages> stage_pipeline_;
  Barrier reordered_[kStages];
  Pipeline<kChunks> scale_pipeline_;
  WideScale wide_scales_[kStages][2];
};

}  // namespace

void launch_hopper_fp4_decode(const Gemm& gemm, cudaStream_t stream) {
  using enum DType;
  if (gemm.b.scales.dtype == kE4M3) return UpcastCta<kE2M1, kE4M3, 16, true>::launch(gemm, stream);
  UpcastCta<kE2M1, kE8M0, 32, true>::launch(gemm, stream);
}

void launch_hopper_upcast(const Gemm& gemm, cudaStream_t stream) {
  using enum DType;
  const BlockScales& scales = gemm.b.scales;
  if (scales.dtype == kE4M3) return UpcastCta<kE2M1, kE4M3, 16>::launch(gemm, stream);
  if (scales.dtype == kBF16) {
    if (scales.block_k == 32) return UpcastCta<kS4, kBF16, 32>::launch(gemm, stream);
    if (scales.block_k == 64) return UpcastCta<kS4, kBF16, 64>::launch(gemm, stream);
    return UpcastCta<kS4, kBF16, 128>::launch(gemm, stream);
  }
  if (scales.dtype == kF32) {
    return with_fp8_format(gemm.b.dtype, [&](auto element) {
      UpcastCta<element.value, kF32, 128>::launch(gemm, stream);
    });
  }
  with_format<kE2M1, kE4M3, kE5M2>(gemm.b.dtype, [&](auto element) {
    UpcastCta<element.value, kE8M0, 32>::launch(gemm, stream);
  });
}

}  // namespace sgmm
