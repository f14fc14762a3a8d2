// The shared memory from which the swapped GEMM multiplies, and the producer warps that fill it.
// A stage holds one or two steps of tokens and weights. Their scales arrive in longer chunks.
#pragma once

#include "common/casts.cuh"
#include "gemm/sm90/operand_map.h"
#include "gemm/sm90/persistent.cuh"
#include "gemm/sm90/scale_chunks.cuh"
#include "gemm/sm90/swapped/swapped.h"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm::sm90 {

// A panel is 128 columns of the result, which are 128 rows of weights. A consumer warp takes 16 of
// them. Lane 4g + c has rows g and g + 8 of those, which are called its halves.
constexpr int kPanelCols = 128, kWarpsPerPanel = 8;
// A chunk serves 32 bytes of each row of scales. With FP8 tokens, a step takes four of them.
using WeightScales = ScaleChunk<16, 3, 48>;
constexpr int kChunkBytes = WeightScales::kBytes / 16 * 16, kMostFp8ChunkSteps = kChunkBytes / 4;

// A tile has one or two panels, of which the CTA multiplies `kPanels` at once. It takes the
// narrowest wgmma of `kWidths` that holds its tokens. It has `kStages` stages of `kStageSteps`
// steps.
template <class Format_, int kPanels_, int kStages_, int kStageSteps_, int... kWidths>
struct SwappedShape {
  using Format = Format_;
  using Widths = std::integer_sequence<int, kWidths...>;
  static constexpr int kTokens = std::max({kWidths...}), kPanels = kPanels_, kStages = kStages_;
  static constexpr int kStageSteps = kStageSteps_, kWarps = kWarpsPerPanel * kPanels;
  static constexpr bool kFp8Tokens = Format::kTokens == DType::kE4M3;
};

// `a` maps the packed tokens, and `b` and `second_half` the weights of the two panels.
struct SwappedParams : Params {
  // The panels' weights again, of which a load fetches half lines. Where rows do not start on cache
  // lines, a row's first line is the last of the row before, and L2 does not hold it for a whole
  // tile. So the steps outside [first_inner_step, end_inner_step) use these, and fetch it only
  // once.
  CUtensorMap row_ends[2];
  int first_inner_step, end_inner_step;
  PackedTokens tokens, hidden;
  WeightColumns weights[2];
  int cols[2];      // how many columns each of `weights` gives
  int scale_bytes;  // of one row in one step
  int chunk_steps;
  int early_tiles;
  bool evicts_first;  // whether a stage uses up the cache lines that it loads

  __device__ int panels() const { return gemm.paired_cols ? 2 : 1; }

  __device__ const CUtensorMap& weight_map(int panel, int step) const {
    if (step < first_inner_step || step >= end_inner_step) return row_ends[panel];
    return panel ? second_half : b;
  }

  // How many of a panel's columns exist. The result is not clamped at 0.
  __device__ int cols_in(const Tile& tile, int panel) const {
    return min(cols[panel] - tile.col, kPanelCols);
  }

  // How many of a panel's slabs exist. Only those are loaded, since TMA is slow to fill in zeros.
  __device__ int slabs_in(const Tile& tile, int panel) const {
    return ceil_div(max(cols_in(tile, panel), 0), kSlabRows);
  }

  // How many steps of the hidden rows a tile gives.
  __device__ int hidden_steps_in(const Tile& tile) const {
    return !gemm.hidden.activation.gated && panels() == 2 && cols_in(tile, 1) > 0 ? 2 : 1;
  }

  __device__ int first_weight_row(const Tile& tile, int panel) const {
    return weights[panel].first_row + tile.col;
  }
};

template <class Shape>
class SwappedStages {
  using Format = typename Shape::Format;

 public:
  static constexpr int kStages = Shape::kStages, kStageSteps = Shape::kStageSteps;
  // Only with two panels and FP8 tokens do the stages leave room for a third chunk.
  static constexpr int kChunks = Shape::kPanels == 2 && Shape::kFp8Tokens ? 3 : 2;
  static constexpr int kBoxTokens = Shape::kPanels == 2 ? 16 : 32;
  static constexpr int kStepBytes = bytes_of(Format::kElement, kStepK);
  static constexpr int kRowBytes = kStageSteps * kStepBytes;
  static constexpr int kSlabBytes = kSlabRows * kRowBytes;
  // A step of FP8 weights is a whole cache line, which is read once. With 4 bits, part of a line
  // may have to stay in L2 for the next stage.
  static constexpr bool kWholeLines = kStepBytes == 128;
  // The scheduler may claim the next tile once this many steps of the current one are left to load.
  static constexpr int kClaimLead = 256 / kStepBytes;
  static constexpr int kStepBoxes = bytes_of(Format::kTokens, kStepK) / kBoxWidthBytes;
  static constexpr int kBoxes = kStageSteps * kStepBoxes;

  struct Buffers {
    uint8_t tokens[kBoxes][Shape::kTokens][kBoxWidthBytes];
    uint8_t weights[Shape::kPanels][kPanelCols * kRowBytes];
  };

  struct Chunk {
    // Lane 4g + c needs the scales of tokens 2c and 2c + 1 of every eight. Each 16 tokens are
    // stored so that it gets its four in one load: 0 1 8 9 | 2 3 10 11 | ...
    alignas(16) float token_scales[kMostFp8ChunkSteps][Shape::kTokens];
    uint8_t weight_scales[Shape::kPanels][kPanelCols][WeightScales::kPitch];
    float biases[Shape::kPanels][kPanelCols];  // only in a tile's last chunk
  };

  struct State {
    PipelineState<kStages> step;
    PipelineState<kChunks> chunk;
  };

  Chunk chunks[kChunks];
  Pipeline<kStages> step_pipeline;
  Pipeline<kChunks> chunk_pipeline;
  Barrier nearly_loaded;  // completes once for each tile, `kClaimLead` steps before its end

  __device__ void init() {
    step_pipeline.init(1, Shape::kWarps);
    chunk_pipeline.init(2 * 32 * kScaleWarps, Shape::kWarps);
    nearly_loaded.init(1);
  }

  // The scales of one row of a panel.
  __device__ static const uint8_t* scales_of(const SwappedParams& params, const Tile& tile,
                                             int panel, int row) {
    const unsigned weight_row = params.first_weight_row(tile, panel) + row;
    return scales_of_row<Format::kScale>(params.weights[panel].b.scales, tile.group,
                                         weight_row / Format::kBlockRows);
  }

  // Loads a tile's stages. With `waits`, the previous kernel may still be writing the tokens.
  __device__ void load_steps(Buffers* buffers, const SwappedParams& params, const Tile& tile,
                             int first_panel, PipelineState<kStages>& state, bool waits) {
    if (waits) {
      if (kWholeLines) prefetch(params, tile);  // with 4-bit weights it gains nothing here
      pdl_wait();
    }
    const bool ends_tile = first_panel + Shape::kPanels >= params.panels();
    const int claim_step =
        ends_tile ? max(params.tokens.steps - kClaimLead, 0) / kStageSteps * kStageSteps : -1;
    const int token_bytes = kBoxes * ceil_div(tile.rows, kBoxTokens) * kBoxTokens * kBoxWidthBytes;
    int rows[Shape::kPanels], slabs[Shape::kPanels], bytes = token_bytes;
#pragma unroll
    for (int slot = 0; slot < Shape::kPanels; ++slot) {
      rows[slot] = params.first_weight_row(tile, first_panel + slot);
      slabs[slot] = params.slabs_in(tile, first_panel + slot);
      bytes += slabs[slot] * kSlabBytes;
    }
#pragma unroll 1
    for (int step = 0; step < params.tokens.steps; step += kStageSteps, state.advance()) {
      Buffers& smem = buffers[state.stage];
      Barrier& full = step_pipeline.full[state.stage];
      step_pipeline.wait_empty(state);
      if (!elect_one()) continue;
      if (step == claim_step) nearly_loaded.arrive();
      full.arrive_expect_tx(bytes);
#pragma unroll
      for (int slot = 0; slot < Shape::kPanels; ++slot) {
        const CUtensorMap& map = params.weight_map(first_panel + slot, step);
#pragma unroll
        for (int slab = 0; slab < kPanelCols / kSlabRows; ++slab) {
          if (slab >= slabs[slot]) break;
          uint8_t* target = smem.weights[slot] + slab * kSlabBytes;
          const int3 at{step * kStepBytes, rows[slot] + slab * kSlabRows, tile.group};
          params.evicts_first ? tma_load_evict_first(target, map, at, full)
                              : tma_load(target, map, at, full);
        }
      }
#pragma unroll
      for (int i = 0; i < kBoxes * Shape::kTokens / kBoxTokens; ++i) {
        const int box = i % kBoxes, token = i / kBoxes * kBoxTokens;
        if (token >= tile.rows) break;
        tma_load(smem.tokens[box][token], params.a, {0, tile.row + token, kStepBoxes * step + box},
                 full);
      }
    }
  }

  // Fetches a tile's first weights into L2, which keeps memory busy while the previous kernel runs.
  // It uses the loads' eviction policy: in an L2 full of normal lines, evict-first ones would leave
  // before they are read. One warp calls it.
  __device__ static void prefetch(const SwappedParams& params, const Tile& tile) {
    constexpr int kSteps = 4;
    if (!elect_one()) return;
#pragma unroll 1
    for (int step = 0; step < min(params.tokens.steps, kSteps); step += kStageSteps) {
#pragma unroll
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
#pragma unroll 1
        for (int slab = 0; slab < params.slabs_in(tile, panel); ++slab) {
          const int row = params.first_weight_row(tile, panel) + slab * kSlabRows;
          const CUtensorMap& map = params.weight_map(panel, step);
          const int3 at{step * kStepBytes, row, tile.group};
          params.evicts_first ? tma_prefetch_evict_first(map, at) : tma_prefetch(map, at);
        }
      }
    }
  }

  // Loads a tile's chunks. Each of the scale warps calls it, and takes half of the weights' rows
  // and every other step of the tokens.
  __device__ void load_chunks(const SwappedParams& params, const Tile& tile, int first_panel,
                              int scale_warp, PipelineState<kChunks>& state, bool waits) {
    constexpr int kRows = Shape::kPanels * kPanelCols / kScaleWarps;
    const int slot = scale_warp * kRows / kPanelCols, panel = first_panel + slot;
    const int first_row = scale_warp * kRows % kPanelCols;
    const int rows = min(params.cols_in(tile, panel) - first_row, kRows);
    const int row_bytes = params.weights[0].b.scales.cols * bytes_of(Format::kScale, 1);
    const uint8_t* scales = scales_of(params, tile, panel, first_row);
#pragma unroll 1
    for (int first = 0; first < params.tokens.steps; first += params.chunk_steps, state.advance()) {
      Chunk& chunk = chunks[state.stage];
      // The biases are read while this warp would be waiting anyway.
      const bool is_last = first + params.chunk_steps >= params.tokens.steps;
      float biases[kRows / 32] = {};
      if (is_last) read_biases(biases, params, tile, panel, first_row, rows);
      chunk_pipeline.wait_empty(state);
      WeightScales::copy<1>(chunk.weight_scales[slot][first_row], scales,
                            Format::kBlockRows > 1 ? min(rows, 1) : rows, row_bytes,
                            first * params.scale_bytes);
#pragma unroll
      for (int i = 0; i < kRows / 32; ++i) {
        if (is_last) chunk.biases[slot][first_row + 32 * i + lane_index()] = biases[i];
      }
      if constexpr (Shape::kFp8Tokens) {
        if (waits && first == 0) pdl_wait();
        copy_token_scales(chunk, params.tokens, tile, first, scale_warp);
      }
      chunk_pipeline.full[state.stage].arrive_after_cp_async();
      chunk_pipeline.full[state.stage].arrive();
    }
  }

 private:
  __device__ static void copy_token_scales(Chunk& chunk, const PackedTokens& tokens,
                                           const Tile& tile, int first_step, int scale_warp) {
    const int lane = lane_index(), position = (lane & 17) + (lane & 6) * 2 + (lane & 8) / 4;
    const float* source = &tokens.scale(first_step, tile.row + lane);
#pragma unroll 1
    for (int i = scale_warp; i < min(tokens.steps - first_step, kMostFp8ChunkSteps);
         i += kScaleWarps) {
#pragma unroll
      for (int token = 0; token < Shape::kTokens; token += 32) {
        if (token + lane >= tile.rows) continue;
        cp_async(&chunk.token_scales[i][token + position],
                 source + int64_t{i} * tokens.rows + token);
      }
    }
  }

  // Each lane reads the bias of every 32nd of `rows` rows.
  template <int kCount>
  __device__ static void read_biases(float (&biases)[kCount], const SwappedParams& params,
                                     const Tile& tile, int panel, int first_row, int rows) {
    const Bias& bias = params.weights[panel].bias;
    if (!bias.values) return;
    const int own_row = params.first_weight_row(tile, panel) + first_row + lane_index();
    const int64_t first = bias.index(tile.group, own_row);
    with_plain_format(bias.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (32 * i + lane_index() >= rows) continue;
        biases[i] = read_number<type.value>(bias.values, first + 32 * i * bias.row_stride);
      }
    });
  }
};

}  // namespace sgmm::sm90
