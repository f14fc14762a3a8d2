// The swapped GEMM's CTA.
#pragma once

#include "gemm/sm90/swapped/epilogue.cuh"
#include "gemm/sm90/swapped/handover.cuh"
#include "gemm/sm90/swapped/mainloop.cuh"
#include "gemm/sm90/swapped/order.cuh"
#include "gemm/sm90/swapped_epilogue.cuh"

namespace sgmm::sm90 {

// With `kAnyResult` it also serves the results that `StagedEpilogue` does not.
template <class Shape, bool kAnyResult = false>
class SwappedCta {
  using Stages = SwappedStages<Shape>;
  using Epilogue = StagedEpilogue<Shape>;

 public:
  using Order = WideTilesFirst<Shape::kTokens>;
  static constexpr int kWarpgroups = Shape::kWarps / 4, kClusterSize = 1;
  static constexpr int kRows = Shape::kTokens, kCols = kPanelCols;
  static constexpr bool kDecode = false, kStepScales = false, kRelaying = false, kChaining = true;
  static constexpr int kProducerRegisters = Shape::kPanels == 2 ? 64 : 40;

  static void launch(SwappedGemm job, cudaStream_t stream) {
    Gemm& gemm = job.gemm;
    require(Epilogue::serves(gemm) || (kAnyResult && !gemm.hidden.present()),
            "this GEMM needs a bfloat16 result, and takes no group scales");
    if (Shape::kPanels == 2 && !gemm.paired_cols) {
      gemm.paired_cols = ceil_div(gemm.b.rows, 2 * kPanelCols) * kPanelCols;
      job.weights[1].first_row = gemm.paired_cols;
    }
    const PackedTokens& tokens = job.tokens;
    SwappedParams params{};
    params.gemm = gemm;
    params.tokens = tokens;
    params.hidden = job.hidden;
    params.chained = job.chained;
    params.early_tiles = job.early_tiles;
    params.scale_bytes = bytes_of(gemm.b.scales.dtype, kStepK / gemm.b.scales.block_k);
    params.chunk_steps = kChunkBytes / params.scale_bytes;
    params.a = make_tensor_map(tokens.elements, DType::kE4M3,
                               {kBoxWidthBytes, tokens.rows, Stages::kStepBoxes * tokens.steps},
                               {kBoxWidthBytes, int64_t{kBoxWidthBytes} * tokens.rows},
                               kBoxWidthBytes, Stages::kBoxTokens);
    map_weights(params, job.weights);
    launch_persistent<SwappedCta>(params, stream);
  }

  // Prefetches this CTA's first tile while the tokens are being packed. It guesses that
  // every group has one tile of tokens. A wrong guess mostly fetches what another CTA wants.
  __device__ static void prefetch_guess(const SwappedParams& params) {
    const int col_tiles = ceil_div(params.gemm.tiled_cols(), kPanelCols);
    const Tile tile{.group = int(blockIdx.x) / col_tiles,
                    .col = int(blockIdx.x) % col_tiles * kPanelCols};
    if (params.first_inner_step > 0 && lane_index() < 2) {
      prefetch_tensor_map(params.row_ends[lane_index()]);
    }
    if (!params.chained && tile.group < params.gemm.bounds.groups) Stages::prefetch(params, tile);
  }

  __device__ void init() { stages_.init(); }

  // Holds the scheduler until the last of the `tiles` that it has posted is nearly loaded. With
  // such late claims the next tile goes to the first CTA that is free, so the SMs end together.
  __device__ void wait_nearly_loaded(int tiles) { stages_.nearly_loaded.wait((tiles - 1) % 2); }

  __device__ void load_operands(const SwappedParams& params, auto& queue) {
    PipelineState<Stages::kStages> state;
    Handover handover(params.chained, params.early_tiles);
    Tile previous{};
    queue.for_each([&](const Tile& posted) {
      const Tile tile = in_registers(posted);
      const bool waits = handover.must_wait(params.tokens, tile);
#pragma unroll 1
      for (int first_panel = 0; first_panel < rounds(params); ++first_panel) {
        stages_.load_steps(buffers_, params, tile, first_panel, state, waits);
      }
      // Once the consumers have freed a stage of this tile, they are done with the previous one.
      if (params.hidden.finished_steps &&
          params.tokens.steps > Stages::kStages * Stages::kStageSteps) {
        report_finished(params.hidden, previous, params.hidden_steps_in(previous));
      }
      previous = tile;
    });
    // The end of this kernel must imply the end of the previous one, even if it had no work.
    pdl_wait();
  }

  __device__ void load_scales(const SwappedParams& params, auto& queue, int scale_warp) {
    PipelineState<Stages::kChunks> state;
    Handover handover(params.chained, params.early_tiles);
    queue.for_each([&](const Tile& posted) {
      const Tile tile = in_registers(posted);
      const bool waits = Shape::kFp8Tokens && handover.must_wait(params.tokens, tile);
#pragma unroll 1
      for (int first_panel = 0; first_panel < rounds(params); ++first_panel) {
        stages_.load_chunks(params, tile, first_panel, scale_warp, state, waits);
      }
    });
  }

  __device__ __forceinline__ void consume(const SwappedParams& params, auto& queue, int warp) {
    typename Stages::State state;
    // All SMs reach their first epilogue together, and memory would idle through its instruction
    // cache misses. So they rehearse it while they wait for the first tile. The rehearsal's tile
    // has row -1, and is neither multiplied nor stored.
    const bool rehearses = params.gemm.hidden.present() && !params.gemm.out;
    queue.for_each(rehearses, [&](const Tile& tile) __attribute__((always_inline)) {
#pragma unroll 1
      for (int first_panel = 0; first_panel < rounds(params) && tile.row >= 0; ++first_panel) {
        const Consumer<Shape> at{stages_, buffers_, state, unsigned(warp), first_panel};
        float acc[kRows / 2] = {};
        if (params.cols_in(tile, at.panel()) > at.first_row() / 64 * 64) {
          multiply(acc, at, params, tile, typename Shape::Widths());
        } else {
          // This warpgroup lies past the last column, and only frees the stages.
          at.for_each_chunk(params, [&](int, int steps) { at.for_each_step(steps, [](Step) {}); });
        }
        stage_or_store(acc, at, params, tile);
      }
      if (!kAnyResult || Epilogue::serves(params.gemm)) epilogue_.finish(params, tile, warp);
    });
  }

 private:
  // Chooses how much a load of weights fetches into L2, as `SwappedParams::row_ends` explains.
  static void map_weights(SwappedParams& params, const WeightColumns (&panels)[2]) {
    const Gemm& gemm = params.gemm;
    const bool shares_lines = bytes_of(gemm.b.dtype, gemm.b.k) % 128 != 0;
    // Such rows give each stage of two steps parts of two lines, which are best fetched together.
    const bool two_lines = shares_lines && Stages::kStageSteps == 2;
    const auto promotion =
        two_lines ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    const int last_steps = shares_lines ? (two_lines ? 256 : 128) / Stages::kStepBytes : 0;
    params.first_inner_step = shares_lines ? 1 : 0;
    params.end_inner_step = params.tokens.steps - last_steps;
    params.evicts_first = Stages::kWholeLines || (Stages::kRowBytes == 128 && !shares_lines);
    for (int panel = 0; panel < 2; ++panel) {
      const WeightColumns& weights = params.weights[panel] = panels[panel];
      params.cols[panel] = std::min(weights.b.rows - weights.first_row, gemm.tiled_cols());
      (panel ? params.second_half : params.b) =
          map_operand(weights.b, Stages::kRowBytes, kSlabRows, promotion);
      if (shares_lines) {
        params.row_ends[panel] =
            map_operand(weights.b, Stages::kRowBytes, kSlabRows, CU_TENSOR_MAP_L2_PROMOTION_L2_64B);
      }
    }
  }

  // A CTA that multiplies one panel at a time takes a tile's panels in turn.
  __device__ static int rounds(const SwappedParams& params) {
    return Shape::kPanels == 2 ? 1 : params.panels();
  }

  // Multiplies with the first width that holds the tile's tokens, into the front of `acc`.
  // If this were not inlined, ptxas would serialise its wgmmas.
  template <int kWidth, int... kWider>
  __device__ __forceinline__ static void multiply(float (&acc)[kRows / 2],
                                                  const Consumer<Shape>& at,
                                                  const SwappedParams& params, const Tile& tile,
                                                  std::integer_sequence<int, kWidth, kWider...>) {
    if constexpr (sizeof...(kWider) > 0) {
      if (tile.rows > kWidth) {
        return multiply(acc, at, params, tile, std::integer_sequence<int, kWider...>());
      }
    }
    Shape::Format::multiply(reinterpret_cast<float (&)[kWidth / 2]>(acc), at, params, tile);
  }

  __device__ void stage_or_store(float (&acc)[kRows / 2], const Consumer<Shape>& at,
                                 const SwappedParams& params, const Tile& tile) {
    const float* first = at.chunk().biases[at.slot()] + at.first_row() + fresh_lane_index() / 4;
    const float2 biases{first[0], first[8]};
    stages_.chunk_pipeline.release(at.state.chunk.stage);
    at.state.chunk.advance();

    const Gemm& gemm = params.gemm;
    if (!kAnyResult || Epilogue::serves(gemm)) {
      epilogue_.stage(acc, biases, tile.rows, at.panel(), at.first_row());
    } else {
      pdl_wait();  // this path may read group scales, and the result to which it adds
      const int col = tile.col + at.first_row() + pair_up_rows(acc);
      if (col < gemm.tiled_cols()) {
        store_swapped(acc, gemm, tile, at.panel() * gemm.paired_cols + col, false);
      }
      __syncwarp();
    }
  }

  // Swizzled boxes need 1024-byte alignment, so they come first.
  typename Stages::Buffers buffers_[Shape::kStages];
  Epilogue epilogue_;
  Stages stages_;
};

}  // namespace sgmm::sm90
