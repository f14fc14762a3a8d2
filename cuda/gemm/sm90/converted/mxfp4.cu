// Blockwise FP8 tokens times MXFP4 weights on many rows, with any fused activation. The converters
// expand the weights to E4M3, which mxfp4_passes.h shows to be exact.
#include <bit>

#include "gemm/sm90/activation_epilogue.cuh"
#include "gemm/sm90/converted/mxfp4_passes.h"
#include "gemm/sm90/converted/stages.cuh"
#include "gemm/sm90/e2m1_to_e4m3.cuh"
#include "gemm/sm90/gemm_cta.cuh"
#include "gemm/sm90/promoting_mainloop.cuh"
#include "gemm/sm90/scale_chunks.cuh"

namespace sgmm {
namespace {

using namespace sm90;

// The E4M3 codes of the eight E2M1 magnitudes, each times 2^shift, one in each byte.
constexpr uint64_t shifted_magnitudes(int shift) {
  constexpr unsigned kHalves[] = {0, 1, 2, 3, 4, 6, 8, 12};  // the magnitudes, times two
  uint64_t table = 0;
  for (int code = 0; code < 8; ++code) {
    const unsigned units = kHalves[code] << (shift + 8);  // of 2^-9, the least subnormal
    const int exponent = std::max(int(std::bit_width(units)) - 4, 0);
    table |= uint64_t{8u * exponent + (units >> exponent)} << 8 * code;
  }
  return table;
}

class Mxfp4Stages : public ConvertedStages<E4m3Instruction, Scaling::kWholeTile> {
  static_assert(Shape::kCols * Shape::kClusterSize == kPanelCols);
  // A warp expands 32 columns. Lane 4g + c takes block c of a step, in columns g, g + 8, g + 16 and
  // g + 24.
  static constexpr int kBlock = 32, kBlocksPerStep = kStageK / kBlock, kColsPerLane = 4;
  static constexpr int kStoredBytes = kStageK / 2;

 public:
  static constexpr int kConverterRegisters = 64;

  __device__ void init() {
    ConvertedStages::init();
    fill_tables(std::make_index_sequence<2 * kTablesPerPass>());
  }

  // Puts a panel's `Passes` into the tile, whose `k_start` an M-grouped GEMM does not use.
  __device__ static Tile described(const StageParams& params, Tile tile, int first_col) {
    if (tile.rows == 0) return tile;
    const Gemm& gemm = params.gemm;
    const int panel = tile.col / kPanelCols + (first_col ? panels_per_half(gemm) : 0);
    const Passes passes = params.passes[int64_t{tile.group} * panels_per_group(gemm) + panel];
    tile.k_start = std::bit_cast<int>(passes);
    tile.passes = __popc(passes.mask);
    return tile;
  }

  // Loads the weights and the tokens' scales. The weights' scale is that of their pass.
  __device__ void load_scales(Buffers* buffers, const Params& params, const Tile& tile,
                              State& state) {
    const Scales::Source source(params, tile);
    for_each_pass(tile, [&](int top) {
      const float scale = top == kNanScale ? 1.f : power_of_two(top - 127 - kLargestShift);
#pragma unroll 1
      for (int step = 0; step * kStageK < params.gemm.a.k; ++step, state.advance()) {
        pipeline_.wait_empty(state);
        if (!elect_one()) continue;
        load_weights(buffers[state.stage], params, tile.group, tile.col, step * kStageK,
                     state.stage);
        source.load(scales_[state.stage], pipeline_.full[state.stage], params, step, tile, scale);
      }
    });
    skip_low_rank(params.gemm, state);
  }

  __device__ void convert(Buffers* buffers, const Gemm& gemm, const Tile& tile, State& state) {
    for_each_pass(tile, [&](int top) { expand_pass(buffers, gemm, tile, top, state); });
    pass_low_rank(gemm, state);
  }

 private:
  // Calls `use` with the largest scale byte of each pass.
  __device__ static void for_each_pass(const Tile& tile, auto use) {
    const Passes passes = std::bit_cast<Passes>(warp_uniform(tile.k_start));
#pragma unroll 1
    for (unsigned mask = passes.mask; mask; mask &= mask - 1) use(passes.top_of(__ffs(mask) - 1));
  }

  __device__ void expand_pass(Buffers* buffers, const Gemm& gemm, const Tile& tile, int top,
                              State& state) {
    const int lane = fresh_lane_index(), warp = warp_uniform(threadIdx.x / 32 % kConverters);
    // Both layouts are swizzled: 16-byte chunk c of a row lies at c ^ row / 2 % 4 as it arrives,
    // and at c ^ row % 8 in the stage.
    const int source = lane / 4 * kStoredBytes + (lane % 4 ^ lane / 8) * 16;
    const int target = lane / 4 * kBoxWidthBytes + (2 * (lane % 4) ^ lane / 4) * 16;
    const uint2* tables = tables_ + (top == kNanScale ? kTablesPerPass : 0);
    const unsigned to_index = kTopTable - top;

    // Past the last column or block, a lane reads the last scale. It is not stored, or meets zeros.
    const int blocks = gemm.b.scales.cols;
    const uint8_t* rows_of_scales[kColsPerLane];
#pragma unroll
    for (int i = 0; i < kColsPerLane; ++i) {
      const int col = min(tile.col + warp * kRowsPerConverter + lane / 4 + 8 * i, gemm.b.rows - 1);
      rows_of_scales[i] = scales_of_row<DType::kE8M0>(gemm.b.scales, tile.group, col);
      asm volatile("" : "+l"(rows_of_scales[i]));  // or each step would compute it anew
    }
    uint32_t scales[kColsPerLane];
    const auto load = [&](int i, int block) {
      scales[i] = load_scale<8>(rows_of_scales[i] + unsigned(min(block + lane % 4, blocks - 1)));
    };
#pragma unroll
    for (int i = 0; i < kColsPerLane; ++i) load(i, 0);
#pragma unroll 1
    for (int block = 0; block < blocks; block += kBlocksPerStep, state.advance()) {
      uint8_t* quarter = quarter_of(buffers[state.stage], warp);
      uint2 table[kColsPerLane];
      uint4 codes[kColsPerLane];
#pragma unroll
      for (int i = 0; i < kColsPerLane; ++i)
        table[i] = tables[min(scales[i] + to_index, unsigned{kBinadesPerPass})];
#pragma unroll
      for (int i = 0; i < kColsPerLane; ++i) load(i, block + kBlocksPerStep);
      arrived_[state.stage].wait(state.phase);
#pragma unroll
      for (int i = 0; i < kColsPerLane; ++i)
        codes[i] = *reinterpret_cast<const uint4*>(quarter + source + 8 * i * kStoredBytes);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kColsPerLane; ++i) {
        uint32_t words[8];
        expand_block(words, codes[i], table[i]);
        uint8_t* rows = quarter + 8 * i * kBoxWidthBytes;
        *reinterpret_cast<uint4*>(rows + target) = {words[0], words[1], words[2], words[3]};
        *reinterpret_cast<uint4*>(rows + (target ^ 16)) = {words[4], words[5], words[6], words[7]};
      }
      converted_[state.stage].arrive();
    }
  }

  // A pass picks a block's table by how far its scale lies above the pass's lowest. The last table
  // is zeros, for the blocks of other passes. The pass for NaN has a second set of tables.
  static constexpr int kTopTable = kBinadesPerPass - 1, kTablesPerPass = kBinadesPerPass + 1;

  template <size_t... kIndex>
  __device__ void fill_tables(std::index_sequence<kIndex...>) {
    constexpr uint64_t kTables[] = {
        kIndex < kBinadesPerPass ? shifted_magnitudes(kLargestShift - kTopTable + int(kIndex))
        : kIndex == kTablesPerPass + kTopTable ? 0x7f7f7f7f7f7f7f7f
                                               : 0 ...};
    ((tables_[kIndex] = {uint32_t(kTables[kIndex]), uint32_t(kTables[kIndex] >> 32)}), ...);
  }

  uint2 tables_[2 * kTablesPerPass];
};

}  // namespace

void launch_hopper_mxfp4_prefill(const Gemm& gemm, cudaStream_t stream) {
  using Mainloop = PromotingMainloop<Mxfp4Stages>;
  const Passes* passes = passes_in_scratch(gemm);
  if (!gemm.hidden.present()) return GemmCta<Mainloop>::launch(gemm, stream, passes);
  GemmCta<Mainloop, ActivationEpilogue<FourSlabs, true>>::launch(gemm, stream, passes);
}

}  // namespace sgmm
