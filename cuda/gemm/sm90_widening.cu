// bfloat16 tokens times MX or NVFP4 weights, for which Hopper has no tensor cores.
//
// Only the left operand of an instruction can come from registers, where widening is cheap. So this
// kernel computes the transposed tile, weights times tokens, which also lets a group with few
// tokens take a narrow instruction.
#include "gemm/sm90/persistent.cuh"
#include "gemm/sm90/tensor_map.h"
#include "gemm/sm90/wgmma.cuh"
#include "gemm/sm90/widen.cuh"

namespace sgmm {
namespace {

using namespace sm90;

template <DType kElement, DType kScale>
class WideningBlock {
  using Row = WeightRow<kElement>;
  static constexpr int kDepth = Row::kDepth, kStages = kElement == DType::kE2M1 ? 4 : 3;
  static constexpr int kWarps = 8, kBoxTokens = 32, kBoxDepth = kBoxWidthBytes / 2;
  static constexpr int kScalesPerStage = kScale == DType::kE8M0 ? 4 : 8;
  // A chunk is eight words of each row's scales, less the three bytes by which a row may be out of
  // line. A ninth word spreads the banks.
  static constexpr int kChunks = 3, kChunkWords = 8, kChunkPitch = 4 * (kChunkWords + 1);
  static constexpr int kChunkStages = (4 * kChunkWords - 3) / kScalesPerStage;
  static constexpr int kChunkDepth = kChunkStages * kDepth;

 public:
  static constexpr int kWarpgroups = kWarps / 4, kClusterBlocks = 1, kRows = 128, kCols = 256;
  using Queue = TileQueue<kRows, kCols, kClusterBlocks>;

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
  }

  __device__ void load_operands(const Params& params, Queue& queue) {
    Cursor<kStages> at;
    queue.for_each([&](const Tile& tile) {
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
  __device__ void load_scales(const Product& product, Queue& queue) {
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

  __device__ void multiply(const Params& params, Queue& queue, int warp) {
    constexpr auto kMajor = gmma::Major::K;
    Positions at;
    queue.for_each([&](const Tile& tile) {
      const int tokens = uniform(tile.rows);
      if (tokens <= 32) {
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

  // A lane has two weight rows in each of two instructions. They are four neighbours, so that its
  // results make one store, in an order that differs between lanes to spread the banks.
  __device__ static int first_weight_row(int warp) { return 32 * warp + lane_index() / 4 * 4; }
  __device__ static int row_order() { return lane_index() / 8; }

  template <class Op>
  __device__ void run(const Product& product, const Tile& tile, int warp, Positions& at) {
    typename Op::CRegisters sums[2] = {};
    Row rows[4];
    int scale_offsets[4];
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      const int row = first_weight_row(warp) + (own ^ row_order());
      rows[own] = Row(row);
      scale_offsets[own] = kChunkPitch * row + (first_scale(product, tile, row) & 3);
    }
    pin(sums[0]);
    pin(sums[1]);
    for (int left = product.a.depth; left > 0; left -= kChunkDepth, at.chunk.advance()) {
      const uint8_t* scales = scales_[at.chunk.slot];
      scale_ring_.wait_filled(at.chunk);
#pragma unroll 1
      for (int depth = min(left, kChunkDepth); depth > 0; depth -= kDepth, at.stage.advance()) {
        stage_ring_.wait_filled(at.stage);
#pragma unroll
        for (int step = 0; step < kDepth / 32; ++step) {
          start_step<Op>(sums, stages_[at.stage.slot], step, rows, scales, scale_offsets);
          cute::warpgroup_wait<1>();
        }
        // ptxas serialises every instruction if one that reads registers stays in flight here.
        cute::warpgroup_wait<0>();
        stage_ring_.release(at.stage.slot);
        scales += kScalesPerStage;
      }
      scale_ring_.release(at.chunk.slot);
    }
    pin(sums[0]);
    pin(sums[1]);
    store(sums, product, tile, tile.col + first_weight_row(warp));
  }

  // Widens 32 elements of each row, while the previous step's products run, and starts theirs.
  template <class Op>
  __device__ static void start_step(typename Op::CRegisters (&sums)[2], const Stage& stage,
                                    int step, const Row (&rows)[4], const uint8_t* scales,
                                    const int (&scale_offsets)[4]) {
    uint32_t pairs[4][4];
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      rows[own].widen(stage.weights, step, pairs[own]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint8_t scale = scales[scale_offsets[own] + (4 * step + i) * kScalesPerStage / 16];
        pairs[own][i] = multiply_pairs(pairs[own][i], widen_scale<kScale>(scale));
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) cute::warpgroup_fence_operand(pairs[i / 4][i % 4]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint64_t tokens = describe<false>(stage.tokens[step / 2], step % 2 * 2 + i / 2);
      mma<Op>(sums[0], true, pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1], tokens);
      mma<Op>(sums[1], true, pairs[2][i], pairs[3][i], pairs[2][i + 1], pairs[3][i + 1], tokens);
    }
    cute::warpgroup_commit_batch();
  }

  template <int kCount>
  __device__ static void store(const float (&sums)[2][kCount], const Product& product,
                               const Tile& tile, int col) {
    if (col >= product.out_pitch) return;
    float factors[4], biases[4];
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      const int line = min(col + (own ^ row_order()), product.b.rows - 1);
      factors[own] = value_or(product.b.factor, tile.group, line, 1.f);
      biases[own] = value_or(product.bias, tile.group, line, 0.f);
    }
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      const float factor =
          value_or(product.a.factor, tile.group, tile.row + min(token, tile.rows - 1), 1.f);
      float four[4];
#pragma unroll
      for (int own = 0; own < 4; ++own) {
        const float sum = sums[own / 2][i / 2 * 4 + own % 2 * 2 + i % 2];
        four[own] = fmaf(sum * factor, factors[own], biases[own]);
      }
      if (token >= tile.rows) continue;
      store_four(product, int64_t{tile.row + token} * product.out_pitch + col, four);
    }
  }

  __device__ static void store_four(const Product& product, int64_t index, const float (&own)[4]) {
    const bool swap_within = row_order() & 1, swap_pairs = row_order() & 2;
    const float2 first = swap_within ? float2{own[1], own[0]} : float2{own[0], own[1]};
    const float2 second = swap_within ? float2{own[3], own[2]} : float2{own[2], own[3]};
    const float2 low = swap_pairs ? second : first, high = swap_pairs ? first : second;
    if (product.out_dtype == DType::kF32) {
      static_cast<float4*>(product.out)[index / 4] = {low.x, low.y, high.x, high.y};
    } else {
      const auto narrow = [&](float2 pair) {
        return product.out_dtype == DType::kBF16 ? narrow_pair<DType::kBF16>(pair.x, pair.y)
                                                 : narrow_pair<DType::kF16>(pair.x, pair.y);
      };
      static_cast<uint2*>(product.out)[index / 4] = {narrow(low), narrow(high)};
    }
  }

  Stage stages_[kStages];
  uint8_t scales_[kChunks][kCols * kChunkPitch];
  Ring<kStages> stage_ring_;
  Ring<kChunks> scale_ring_;
};

}  // namespace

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
