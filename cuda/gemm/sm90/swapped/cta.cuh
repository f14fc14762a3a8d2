// The swapped GEMM's CTA.
#pragma once

#include "gemm/sm90/swapped/epilogue.cuh"
#include "gemm/sm90/swapped/mainloop.cuh"
#include "gemm/sm90/swapped_epilogue.cuh"

namespace sgmm::sm90 {

// With `kAnyResult` it also serves the results that `StagedEpilogue` does not.
template <class Shape, bool kAnyResult = false>
class SwappedCta {
  using Stages = SwappedStages<Shape>;
  using Epilogue = StagedEpilogue<Shape>;

 public:
  static constexpr int kWarpgroups = Shape::kWarps / 4, kClusterSize = 1;
  static constexpr int kRows = Shape::kTokens, kCols = kPanelCols;
  static constexpr bool kDecode = false, kStepScales = false, kRelaying = false, kChaining = true;
  static constexpr int kProducerRegisters = kRows > 48 ? 32 : 64;

  static void launch(SwappedGemm job, cudaStream_t stream) {
    Gemm& gemm = job.gemm;
    require(Epilogue::serves(gemm) || (kAnyResult && !gemm.hidden.present()),
            "this GEMM needs a bfloat16 result, and takes no group scales");
    if (Shape::kPanels == 2 && !gemm.paired_cols) {
      gemm.paired_cols = ceil_div(gemm.b.rows, 2 * kPanelCols) * kPanelCols;
      job.weights[1].first_row = gemm.paired_cols;
    }
    const PackedTokens& tokens = job.tokens;
    SwappedParams params{{}, tokens, job.hidden, {job.weights[0], job.weights[1]}};
    params.gemm = gemm;
    params.chained = job.chained;
    params.guesses = job.guesses;
    params.few_ids = job.few_ids;
    params.streams = is_decode(gemm);
    params.scale_bytes = bytes_of(gemm.b.scales.dtype, kStepK / gemm.b.scales.block_k);
    params.chunk_steps = kChunkBytes / 4 * 4 / params.scale_bytes;
    params.a = make_tensor_map(
        tokens.elements, DType::kE4M3, {kBoxWidthBytes, tokens.rows, Stages::kBoxes * tokens.steps},
        {kBoxWidthBytes, int64_t{kBoxWidthBytes} * tokens.rows}, kBoxWidthBytes, Stages::kBoxTokens);
    for (int panel = 0; panel < Shape::kPanels; ++panel) {
      const WeightColumns& weights = job.weights[panel];
      (panel ? params.second_half : params.b) =
          map_operand(weights.b, Stages::kRowBytes, kPanelCols, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
      params.cols[panel] = std::min(weights.b.rows - weights.first_row, gemm.tiled_cols());
    }
    launch_persistent<SwappedCta>(params, stream);
  }

  __device__ static void prefetch_guess(const SwappedParams& params) {
    const Gemm& gemm = params.gemm;
    const unsigned col_tiles = ceil_div(gemm.tiled_cols(), kPanelCols);
    unsigned group = blockIdx.x / col_tiles;
    if (params.few_ids) group = group < gemm.a.rows ? params.few_ids[group] : -1;
    if (group >= gemm.bounds.groups) return;
    Stages::prefetch(params, {.group = int(group), .col = int(blockIdx.x % col_tiles) * kPanelCols});
  }

  __device__ void init() { stages_.init(); }

  __device__ void load_operands(const SwappedParams& params, auto& queue) {
    PipelineState<Stages::kStages> state;
    bool waits = params.chained;
    queue.for_each([&](const Tile& tile) {
      stages_.load_steps(buffers_, params, in_registers(tile), state, waits);
      waits = false;
    });
    // The end of this kernel must imply the end of the previous one, even if it had no work.
    if (waits) pdl_wait();
  }

  __device__ void load_scales(const SwappedParams& params, auto& queue, int scale_warp) {
    PipelineState<Stages::kChunks> state;
    bool waits = params.chained;
    queue.for_each([&](const Tile& tile) {
      stages_.load_chunks(params, in_registers(tile), scale_warp, state, waits);
      waits = false;
    });
  }

  __device__ void consume(const SwappedParams& params, auto& queue, int warp) {
    typename Stages::State state;
    queue.for_each([&](const Tile& posted) {
      const Tile tile = in_registers(posted);
      const Consumer<Shape> at{stages_, buffers_, state, unsigned(warp)};
      if (tile.rows <= 16) {
        multiply<16>(at, params, tile);
      } else if (kRows == 32 || tile.rows <= 32) {
        multiply<32>(at, params, tile);
      } else if (kRows == 48 || tile.rows <= 48) {
        multiply<std::min(kRows, 48)>(at, params, tile);
      } else {
        multiply<kRows>(at, params, tile);
      }
      if (!kAnyResult || Epilogue::serves(params.gemm)) epilogue_.finish(params, tile, warp);
    });
  }

 private:
  // Multiplies a tile, and stages or stores it.
  template <int kTokens>
  __device__ void multiply(const Consumer<Shape>& at, const SwappedParams& params,
                           const Tile& tile) {
    float acc[kTokens / 2] = {};
    Shape::Format::multiply(acc, at, params, tile);
    const int row = at.first_row() + fresh_lane_index() / 4;
    const float2 biases{at.chunk().bias(at.panel(), row), at.chunk().bias(at.panel(), row + 8)};
    stages_.chunk_pipeline.release(at.state.chunk.stage);
    at.state.chunk.advance();

    const Gemm& gemm = params.gemm;
    if (!kAnyResult || Epilogue::serves(gemm)) {
      epilogue_.stage(acc, biases, at.panel(), at.first_row());
    } else {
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
