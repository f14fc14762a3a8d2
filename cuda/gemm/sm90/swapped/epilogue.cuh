// The swapped GEMM's epilogue for bfloat16. The consumers add the bias, round, and transpose the
// tile into shared memory. From there they store its rows, or activate and quantize them, or both.
#pragma once

#include "common/activations.cuh"
#include "common/scale_formulas.cuh"
#include "common/vectors.cuh"
#include "gemm/sm90/swapped/stages.cuh"
#include "gemm/sm90/token_order.cuh"
#include "pipeline/named_barriers.cuh"

namespace sgmm::sm90 {

template <class Shape>
class StagedEpilogue {
  static constexpr DType kOut = DType::kBF16;
  using Eight = Vec8<kOut>;
  // Sixteen lanes finish a token's panel. One more vector of padding avoids bank conflicts.
  static constexpr int kLanes = kPanelCols / 8, kPitch = kLanes + 1;

 public:
  // Other results go straight from the accumulators to memory, by `store_swapped`.
  __host__ __device__ static bool serves(const Gemm& gemm) {
    return gemm.out_dtype == kOut && !gemm.accumulate && !gemm.a.group_scale.values &&
           !gemm.b.group_scale.values;
  }

  // Stages a warp's 16 rows of a panel. `biases` are those of a lane's two rows.
  template <int kCount>
  __device__ void stage(const float (&acc)[kCount], float2 biases, int tokens, int panel,
                        int first_row) {
    const int lane = fresh_lane_index(), token = lane / 16 * 8 + lane % 8;
    Eight* target = &staged_[panel][token][first_row / 8 + lane / 8 % 2];
    sync_epilogue<32 * Shape::kWarps>();  // with those that still read the previous tile
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      if (2 * first >= tokens) break;
      const auto pair = [&](int i) {
        const float bias = i % 2 ? biases.y : biases.x;
        return downcast_pair<kOut>(acc[first + 2 * i] + bias, acc[first + 2 * i + 1] + bias);
      };
      stmatrix_transposed(target + 2 * first * kPitch, {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  __device__ void finish(const SwappedParams& params, const Tile& tile, int warp) const {
    const Gemm& gemm = params.gemm;
    sync_epilogue<32 * Shape::kWarps>();
    if (gemm.out) store_products(params, tile, warp);
    if (gemm.hidden.present()) {
      with_function(gemm.hidden.activation,
                    [&](auto function) { store_hidden(params, tile, warp, function); });
    }
  }

 private:
  static constexpr int kTokensAtOnce = 32 / kLanes * Shape::kWarps;

  __device__ void store_products(const SwappedParams& params, const Tile& tile, int warp) const {
    const Gemm& gemm = params.gemm;
    const int own = fresh_lane_index() % kLanes,
              first_token = 2 * warp + fresh_lane_index() / kLanes;
#pragma unroll 1
    for (int panel = 0; panel < params.panels(); ++panel) {
      const int col = panel * gemm.paired_cols + tile.col + 8 * own;
      if (col >= gemm.out_pitch || tile.col + 8 * own >= gemm.tiled_cols()) continue;
#pragma unroll
      for (int i = 0; i < ceil_div(Shape::kTokens, kTokensAtOnce); ++i) {
        const int token = first_token + i * kTokensAtOnce;
        if (token >= tile.rows) continue;
        staged_[panel][token][own].store(gemm.out,
                                         int64_t{tile.row + token} * gemm.out_pitch + col);
      }
    }
  }

  // The activation is rounded to bfloat16 before it is quantized, as a separate pass would do.
  // Row -1, which is a rehearsal's, is not stored.
  template <class Function>
  __device__ void store_hidden(const SwappedParams& params, const Tile& tile, int warp,
                               Function function) const {
    const Gemm& gemm = params.gemm;
    const bool gated = gemm.hidden.activation.gated;
    const int own = fresh_lane_index() % kLanes, cols = gated ? gemm.paired_cols : gemm.b.rows;
#pragma unroll 1
    for (int panel = 0; panel < (gated ? 1 : params.panels()); ++panel) {
      const int col = panel * gemm.paired_cols + tile.col;
      if (col >= cols) break;
#pragma unroll 1
      for (int first = 2 * warp; first < tile.rows; first += kTokensAtOnce) {
        const int token = first + fresh_lane_index() / kLanes;
        const Eight x = staged_[panel][token][own], up = staged_[1][token][own];
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          values[i] = function(x[i]).value * (gated ? clip_up(function, up[i]).value : 1.f);
        }
        const Eight hidden = col + 8 * own < cols ? Eight::round(values) : Eight{};
        const int row = token < tile.rows ? tile.row + token : -1;
        if constexpr (Shape::kFp8Tokens) {
          store_quantized(params, hidden, row, col, cols);
        } else if (row >= 0) {
          store_reordered(params.hidden, hidden, row, col);
        }
      }
    }
  }

  // Quantizes a panel of hidden row `row`, unless that is -1. The whole warp must call it.
  __device__ static void store_quantized(const SwappedParams& params, const Eight& hidden, int row,
                                         int col, int cols) {
    const auto larger = [&](int i) {
      return hidden.pair_at(i).larger_magnitudes(hidden.pair_at(i + 1));
    };
    const float amax = largest_in_lanes<kLanes>(larger(0).larger_magnitudes(larger(2))).amax();
    const Scale scale = power_of_two_scale(amax, DType::kE4M3, DType::kF32);
    const auto codes = [&](int i) {
      return quantize_pair<DType::kE4M3>(hidden.pair_at(i).values(), scale.inverse);
    };
    const uint2 words{codes(0) | codes(1) << 16, codes(2) | codes(3) << 16};
    if (row < 0) return;
    const int own = fresh_lane_index() % kLanes, step = col / kStepK;
    if (const PackedTokens& packed = params.hidden; packed.elements) {
      uint32_t* target = packed.box(step, row) + own % 4 * 8 + own / 4;
      target[0] = words.x;
      target[4] = words.y;
      if (own == 0) packed.scale(step, row) = __uint_as_float(scale.bits);
    } else {
      const Hidden& out = params.gemm.hidden;
      auto* target = reinterpret_cast<uint2*>(out.data + int64_t{row} * cols + col);
      if (col + 8 * own < cols) target[own] = words;
      if (own == 0) out.scales[int64_t{row} * ceil_div(cols, kStepK) + step] = scale.bits;
    }
  }

  // Stores a panel of a hidden row in bfloat16, in the order of sm90/token_order.cuh.
  __device__ static void store_reordered(const PackedTokens& packed, const Eight& hidden, int row,
                                         int col) {
    const int block = fresh_lane_index() % kLanes / 4, word = fresh_lane_index() % 4;
    uint32_t* target = packed.box(col / kStepK * 2 + word / 2, row) + word % 2 * 16 + block;
#pragma unroll
    for (int i = 0; i < 4; ++i) target[4 * i] = reordered_pair(hidden.chunks[0], i);
  }

  Eight staged_[2][Shape::kTokens][kPitch];
};

}  // namespace sgmm::sm90
