// FP8 stages whose weights arrive as MXFP4. mxfp4_passes.h explains why that is exact.
//
// The packed weights and their scales arrive in a ring of their own. A further warpgroup expands
// them from there into the stages, as E4M3. The consumers see the same stages as for FP8 weights,
// so every epilogue works.
#pragma once

#include <bit>

#include "gemm/sm90/mxfp4_passes.h"
#include "gemm/sm90/stages.cuh"
#include "pipeline/cp_async.cuh"

namespace sgmm::sm90 {

// The E4M3 codes of the eight E2M1 magnitudes, each times 2^shift, one in each byte.
constexpr uint64_t e4m3_table(int shift) {
  constexpr unsigned kHalves[] = {0, 1, 2, 3, 4, 6, 8, 12};  // the magnitudes, times two
  uint64_t table = 0;
  for (int code = 0; code < 8; ++code) {
    const unsigned units = kHalves[code] << (shift + 8);  // of 2^-9, the least subnormal
    const int exponent = std::max(int(std::bit_width(units)) - 4, 0);
    table |= uint64_t{8u * exponent + (units >> exponent)} << 8 * code;
  }
  return table;
}

// Expands eight E2M1 codes to E4M3. Each code's magnitude selects a byte of `table`.
__device__ inline uint2 expand_e2m1(uint32_t codes, uint2 table) {
  const auto select = [](uint32_t low, uint32_t high, uint32_t selector) {
    return ptx::prmt(low, high, selector);
  };
  // An odd code's sign is already the top bit of a byte. The shift puts an even code's there.
  const uint32_t magnitudes = codes & 0x77777777u, even = codes << 4;
  constexpr uint32_t kSigns = 0x80808080u;
  return {select(table.x, table.y, magnitudes) | (select(even, codes, 0x5140) & kSigns),
          select(table.x, table.y, magnitudes >> 16) | (select(even, codes, 0x7362) & kSigns)};
}

__device__ inline uint4 expand_e2m1(uint2 codes, uint2 table) {
  const uint2 front = expand_e2m1(codes.x, table), back = expand_e2m1(codes.y, table);
  return {front.x, front.y, back.x, back.y};
}

template <class Shape, class Instruction>
class Mxfp4Stages : public Stages<Shape, Instruction, Scaling::kWholeTile> {
  using Base = Stages<Shape, Instruction, Scaling::kWholeTile>;
  static_assert(Shape::kCols * Shape::kClusterSize == kPanelCols);
  static constexpr int kStageK = Base::kStageK, kPackedBytes = kStageK / 2;
  static constexpr int kPackedStages = 6;
  // A column's four scales for a step may start at any byte, so two aligned words hold them.
  static constexpr int kScalePitch = 8;
  // A lane expands one block of 32 in each of four columns, which are eight apart.
  static constexpr int kExpanders = 4, kColsPerWarp = Shape::kCols / kExpanders, kBlocksPerLane = 4;

 public:
  using typename Base::Buffers;
  struct State : Base::State {
    PipelineState<kPackedStages> packed;
  };

  static CUtensorMap map_b(const Gemm& gemm, int half) {
    return map_operand(Base::half_of_b(gemm, half), kPackedBytes, Shape::kCols);
  }

  __device__ void init() {
    Base::init(32 * kExpanders);
    packed_pipeline_.init(1 + 32, kExpanders);
    fill_tables(std::make_index_sequence<2 * kTablesPerPass>());
  }

  // Puts a panel's `Passes` into the tile, whose `k_start` an M-grouped GEMM does not use.
  __device__ static Tile described(const Params& params, Tile tile, int first_col) {
    if (tile.rows == 0) return tile;
    const Gemm& gemm = params.gemm;
    const int panel = tile.col / kPanelCols + (first_col ? panels_per_half(gemm) : 0);
    const Passes passes = params.passes[int64_t{tile.group} * panels_per_group(gemm) + panel];
    tile.k_start = std::bit_cast<int>(passes);
    tile.passes = __popc(passes.mask);
    return tile;
  }

  __device__ static int steps_of(const Tile& tile) {
    return warp_uniform(ceil_div(tile.k, kStageK) * tile.passes);
  }

  // Loads a tile's tokens and their scales, once for each pass. One producer warp calls it.
  __device__ void load(Buffers* buffers, const Params& params, const Tile tile, State& state) {
    const typename Base::Scales::Source scales(params, tile);
    for_each_step(tile, [&](int k) {
      Barrier& full = this->pipeline_.full[state.stage];
      this->pipeline_.wait_empty(state);
      if (elect_one()) {
        full.arrive_expect_tx(ceil_div(tile.rows, kSlabRows) * kBoxBytes);
        Base::load_a(buffers[state.stage], params, tile, k, full, 0);
        scales.load_rows(this->scales_[state.stage], full, params, k / kStageK);
      }
      state.advance();
    });
  }

  // Loads the packed weights and their scales. Another producer warp calls it.
  __device__ void load_scales(Buffers*, const Params& params, const Tile tile, State& state) {
    const Gemm& gemm = params.gemm;
    const bool is_second = gemm.halves == Halves::kBAlongN && tile.col >= gemm.b.rows / 2;
    const CUtensorMap& weights = is_second ? params.second_half : params.b;
    const int col = is_second ? tile.col - gemm.b.rows / 2 : tile.col;
    for_each_step(tile, [&](int k) {
      Barrier& full = packed_pipeline_.full[state.packed.stage];
      packed_pipeline_.wait_empty(state.packed);
      if (elect_one()) {
        full.arrive_expect_tx(sizeof(packed_[0]));
        tma_load(packed_[state.packed.stage], weights, {k / 2, col, tile.group}, full);
      }
      load_weight_scales(packed_scales_[state.packed.stage], gemm.b.scales, tile, k / 32);
      full.arrive_after_cp_async();
      state.packed.advance();
    });
  }

  // Expands a tile's weights. Each warp of the further warpgroup calls it, with `warp` from 0 to 3.
  __device__ void expand(Buffers* buffers, const BlockScales& scales, const Tile tile, State& state,
                         int warp) {
    const int lane = lane_index(), block = lane % 4, own_col = warp * kColsPerWarp + lane / 4;
    // Both layouts are swizzled: 16-byte chunk c of a row lies at c ^ row / 2 % 4 in the packed
    // box, and at c ^ row % 8 in the stage.
    const int source = own_col * kPackedBytes + (block ^ lane / 8) * 16;
    const int target = own_col * kBoxWidthBytes + (2 * block ^ lane / 4) * 16;
    const int scale_at = own_col * kScalePitch + block + (first_scale(scales, tile, own_col) & 3);
    const Passes passes = std::bit_cast<Passes>(tile.k_start);
    for (unsigned mask = passes.mask; mask; mask &= mask - 1) {
      const int pass = __ffs(mask) - 1, top = passes.top_of(pass);
      const float pass_scale = pass == kNanPass ? 1.f : power_of_two(top - 127 - kLargestShift);
      const uint2* tables = tables_ + (pass == kNanPass ? kTablesPerPass : 0);
#pragma unroll 1
      for (int k = 0; k < tile.k; k += kStageK, state.advance(), state.packed.advance()) {
        // The weights are expanded in registers first, while the stage may still be in use.
        uint4 expanded[kBlocksPerLane][2];
        packed_pipeline_.wait_full(state.packed);
#pragma unroll
        for (int i = 0; i < kBlocksPerLane; ++i) {
          const uint32_t scale = packed_scales_[state.packed.stage][scale_at + 8 * i * kScalePitch];
          const uint2 table = tables[min(top - scale, unsigned{kBinadesPerPass})];
          const uint4 codes = *reinterpret_cast<const uint4*>(
              &packed_[state.packed.stage][source + 8 * i * kPackedBytes]);
          expanded[i][0] = expand_e2m1(uint2{codes.x, codes.y}, table);
          expanded[i][1] = expand_e2m1(uint2{codes.z, codes.w}, table);
        }
        packed_pipeline_.release(state.packed.stage);
        this->pipeline_.wait_empty(state);
#pragma unroll
        for (int i = 0; i < kBlocksPerLane; ++i) {
          uint8_t* rows = &buffers[state.stage].b[0][0] + 8 * i * kBoxWidthBytes;
          *reinterpret_cast<uint4*>(rows + target) = expanded[i][0];
          *reinterpret_cast<uint4*>(rows + (target ^ 16)) = expanded[i][1];
        }
        if (own_col + block == 0) this->scales_[state.stage].set_tile_scale(tile, pass_scale);
        fence_async_proxy();
        this->pipeline_.full[state.stage].arrive();
      }
    }
  }

 private:
  // Calls `step(k)` for each stage of K, in each pass.
  __device__ static void for_each_step(const Tile& tile, auto step) {
#pragma unroll 1
    for (int pass = 0; pass < tile.passes; ++pass) {
#pragma unroll 1
      for (int k = 0; k < tile.k; k += kStageK) step(k);
    }
  }

  // A pass picks a block's table by how far its scale lies below the pass's top. The last table is
  // zeros, for the blocks of other passes. The pass for NaN has a second set of tables.
  static constexpr int kTablesPerPass = kBinadesPerPass + 1;

  template <size_t... kIndex>
  __device__ void fill_tables(std::index_sequence<kIndex...>) {
    constexpr uint64_t kTables[] = {kIndex < kBinadesPerPass
                                        ? e4m3_table(kLargestShift - int(kIndex))
                                    : kIndex == kTablesPerPass ? 0x7f7f7f7f7f7f7f7f
                                                               : 0 ...};
    ((tables_[kIndex] = {uint32_t(kTables[kIndex]), uint32_t(kTables[kIndex] >> 32)}), ...);
  }

  __device__ static int64_t first_scale(const BlockScales& scales, const Tile& tile, int col) {
    return (int64_t{tile.group} * scales.rows + tile.col + col) * scales.cols;
  }

  // Bytes past a column's end arrive as zeros: they meet zero elements, and must not be NaN.
  __device__ static void load_weight_scales(uint8_t* target, const BlockScales& scales,
                                            const Tile& tile, int first_block) {
    // A lane's columns are 16 apart, so all are misaligned by the same amount.
    const int lane = fresh_lane_index(), own_col = lane / 2, at = first_block + lane % 2 * 4;
    const int64_t start = first_scale(scales, tile, own_col);
    const int bytes = min(max(scales.cols - at + int(start & 3), 0), 4);
    const uint8_t* source =
        static_cast<const uint8_t*>(scales.values) + (start & ~3) + (bytes ? at : 0);
#pragma unroll
    for (int col = 0; col < Shape::kCols; col += 16) {
      if (tile.col + own_col + col >= scales.rows) break;
      cp_async(target + 4 * lane + col * kScalePitch, source + int64_t{col} * scales.cols, bytes);
    }
  }

  // 2^exponent, which may be subnormal.
  __device__ static float power_of_two(int exponent) {
    return __int_as_float(exponent >= -126 ? (exponent + 127) << 23 : 1 << (exponent + 149));
  }

  uint2 tables_[2 * kTablesPerPass];
  Pipeline<kPackedStages> packed_pipeline_;
  alignas(4) uint8_t packed_scales_[kPackedStages][Shape::kCols * kScalePitch];
  alignas(512) uint8_t packed_[kPackedStages][Shape::kCols * kPackedBytes];
};

}  // namespace sgmm::sm90
