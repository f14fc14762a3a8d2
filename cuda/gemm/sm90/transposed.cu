// dgrad through 4-bit weights as they are stored, with bfloat16 gradients. The weights are MN-major
// here: the result's columns lie side by side in a row, and a scale covers several of them.
//
// Like upcast.cu it swaps A and B, and upcasts the weights in registers. A transposing ldmatrix
// takes four codes as one entry, and so gives lane 4g + c this word, for each eight of K:
//   bits 0-15    columns 4g to 4g + 3, at k = 2c
//   bits 16-31   the same columns, at k = 2c + 1
// Codes i and i + 4 of it are a pair of the wgmma's A. A warp needs two of the four columns, so two
// warps read the same 32.
//
// Each k has scales of its own. A small kernel first arranges them by stage, in bfloat16.
#include "gemm/sm90/transposed.h"

#include "gemm/sm90/operand_map.h"
#include "gemm/sm90/persistent.cuh"
#include "gemm/sm90/swapped_epilogue.cuh"
#include "gemm/sm90/upcast_weights.cuh"
#include "gemm/sm90/wgmma.cuh"
#include "pipeline/ldmatrix.cuh"

namespace sgmm {
namespace {

using namespace sm90;
using enum DType;

constexpr int kStageK = kTransposedStageK;

// The scales of one stage. Within each 32 of K, the eight that lane 4g + c needs lie together:
//   position  0 1 2 3  4  5  6  7 | 8 9 10 11 ...
//   k         0 1 8 9 16 17 24 25 | 2 3 10 11 ...
template <int kColsPerScale>
struct alignas(16) StageScales {
  static constexpr int kBlocks = kTransposedCols / kColsPerScale;
  uint16_t values[kBlocks][kStageK];
};

// One CTA for each stage, in the order [group, tile of columns, stage]. Scales that do not exist
// become zeros: they meet zero elements, and must not be NaN.
template <DType kScale, int kColsPerScale>
__global__ void __launch_bounds__(kStageK) arrange_scales(const __grid_constant__ Gemm gemm) {
  using Scales = StageScales<kColsPerScale>;
  __shared__ Scales arranged;
  pdl_launch_dependents();
  pdl_wait();
  const Operand& b = gemm.b;
  const unsigned stages = ceil_div(b.k, kStageK), tiles = ceil_div(b.rows, kTransposedCols);
  const int block = threadIdx.x % Scales::kBlocks;
  const int col = blockIdx.x / stages % tiles * kTransposedCols + block * kColsPerScale;
  const int first_k = blockIdx.x % stages * kStageK;
  const auto* source = static_cast<const Unsigned<bits_of(kScale)>*>(b.scales.values) +
                       (int64_t{blockIdx.x / stages / tiles} * b.k + first_k) * b.scales.rows +
                       col / b.scales.block_rows;
#pragma unroll
  for (int i = 0; i < Scales::kBlocks; ++i) {
    const int k = (i * kStageK + threadIdx.x) / Scales::kBlocks;
    uint32_t scale = 0;
    if (first_k + k < b.k && col < b.rows) {
      scale = source[int64_t{k} * b.scales.rows];
      if constexpr (kScale != kBF16) scale = upcast_scale<kScale>(scale);
    }
    arranged.values[block][(k & ~30) + (k & 6) * 4 + (k & 24) / 4] = scale;
  }
  __syncthreads();
  auto* target = reinterpret_cast<Scales*>(gemm.scratch + kCounterWords) + blockIdx.x;
  for (int i = threadIdx.x; i < sizeof(Scales) / 16; i += kStageK) {
    reinterpret_cast<uint4*>(target)[i] = reinterpret_cast<const uint4*>(&arranged)[i];
  }
}

template <DType kElement, int kColsPerScale>
class TransposedCta {
  using Scales = StageScales<kColsPerScale>;
  static constexpr int kStages = 4, kWarps = 16, kBoxTokens = 32, kBoxK = kBoxWidthBytes / 2;

 public:
  static constexpr int kWarpgroups = kWarps / 4, kClusterSize = 1;
  static constexpr int kRows = 128, kCols = kTransposedCols, kProducerRegisters = 32;
  static constexpr bool kDecode = false, kStepScales = false, kRelaying = false;

  template <DType kScale>
  static void launch(const Gemm& gemm, cudaStream_t stream) {
    sgmm::launch<arrange_scales<kScale, kColsPerScale>, Target::kHopper>(transposed_stages(gemm.b),
                                                                         kStageK, 0, stream, gemm);
    launch_persistent<TransposedCta>({map_operand(gemm.a, kBoxWidthBytes, kBoxTokens),
                                      map_operand(gemm.b, kBoxWidthBytes, kStageK),
                                      {},
                                      gemm},
                                     stream);
  }

  __device__ void init() { pipeline_.init(2, kWarps); }

  __device__ void load_operands(const Params& params, auto& queue) {
    PipelineState<kStages> state;
    queue.for_each([&](const Tile tile) {
      const int boxes = 2 * ceil_div(tile.rows, kBoxTokens);
      for (int k = 0; k < tile.k; k += kStageK, state.advance()) {
        Stage& smem = stages_[state.stage];
        Barrier& full = pipeline_.full[state.stage];
        pipeline_.wait_empty(state);
        if (!elect_one()) continue;
        full.arrive_expect_tx(sizeof(smem.weights) + boxes * kBoxTokens * kBoxWidthBytes);
        tma_load(smem.weights, params.b, {tile.col / 2, k, tile.group}, full);
#pragma unroll 1
        for (int box = 0; box < boxes; ++box) {
          const int token = box / 2 * kBoxTokens;
          tma_load(smem.tokens[box % 2][token], params.a,
                   {k + box % 2 * kBoxK, tile.row + token, 0}, full);
        }
      }
    });
  }

  __device__ void load_scales(const Params& params, auto& queue) {
    const Gemm& gemm = params.gemm;
    const int stages = ceil_div(gemm.b.k, kStageK), tiles = ceil_div(gemm.b.rows, kCols);
    PipelineState<kStages> state;
    queue.for_each([&](const Tile tile) {
      const Scales* source = reinterpret_cast<const Scales*>(gemm.scratch + kCounterWords) +
                             (int64_t{tile.group} * tiles + tile.col / kCols) * stages;
      for (int stage = 0; stage < stages; ++stage, state.advance()) {
        pipeline_.wait_empty(state);
        if (!elect_one()) continue;
        pipeline_.full[state.stage].arrive_expect_tx(sizeof(Scales));
        bulk_load(&scales_[state.stage], source + stage, sizeof(Scales),
                  pipeline_.full[state.stage]);
      }
    });
  }

  __device__ void consume(const Params& params, auto& queue, int warp) {
    constexpr auto kMajor = gmma::Major::K;
    PipelineState<kStages> state;
    queue.for_each([&](const Tile& tile) {
      const int tokens = warp_uniform(tile.rows);
      if (tokens <= 32) {
        run<gmma::MMA_64x32x16_F32BF16BF16_RS<kMajor, kMajor>>(params.gemm, tile, warp, state);
      } else if (tokens <= 64) {
        run<gmma::MMA_64x64x16_F32BF16BF16_RS<kMajor, kMajor>>(params.gemm, tile, warp, state);
      } else if (tokens <= 96) {
        run<gmma::MMA_64x96x16_F32BF16BF16_RS<kMajor, kMajor>>(params.gemm, tile, warp, state);
      } else {
        run<gmma::MMA_64x128x16_F32BF16BF16_RS<kMajor, kMajor>>(params.gemm, tile, warp, state);
      }
    });
  }

 private:
  struct Stage {
    uint8_t tokens[kStageK / kBoxK][kRows][kBoxWidthBytes];
    uint8_t weights[kStageK][kBoxWidthBytes];
  };

  // The first of a lane's two columns.
  __device__ static int own_col(int warp) {
    return warp / 2 * 32 + lane_index() / 4 * 4 + warp % 2 * 2;
  }

  template <class Op>
  __device__ void run(const Gemm& gemm, const Tile& tile, int warp, PipelineState<kStages>& state) {
    typename Op::CRegisters acc = {};
    fence_operands(acc);
#pragma unroll 1
    for (int k = gemm.a.k; k > 0; k -= kStageK, state.advance()) {
      pipeline_.wait_full(state);
      multiply_stage<Op>(acc, state.stage, warp);
      pipeline_.release(state.stage);
    }
    fence_operands(acc);
    store_swapped(acc, gemm, tile, tile.col + own_col(warp), false);
    __syncwarp();
  }

  // Upcasts each 32 of K while the wgmmas of the previous 32 run.
  template <class Op>
  __device__ void multiply_stage(typename Op::CRegisters& acc, int stage, int warp) const {
    const Stage& smem = stages_[stage];
    const int lane = lane_index();
    const auto* scales =
        reinterpret_cast<const uint4*>(scales_[stage].values[own_col(warp) / kColsPerScale]);
#pragma unroll
    for (int part = 0; part < kStageK / 32; ++part) {
      const uint4 loaded =
          ldmatrix<true>(&smem.weights[32 * part + lane][(warp / 2 ^ lane % 8) * 16]);
      const uint4 scale = scales[4 * part + lane % 4];
      const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      const uint32_t pair_scales[] = {scale.x, scale.y, scale.z, scale.w};
      uint32_t pairs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t codes = words[i / 2] >> (warp % 2 * 8 + i % 2 * 4);
        pairs[i] = multiply_pairs(upcast(codes), pair_scales[i / 2]);
        cute::warpgroup_fence_operand(pairs[i]);
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int instruction = 2 * part + i;
        mma<Op>(acc, true, pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3],
                smem_descriptor<false>(smem.tokens[instruction / kStepsPerBox], 0,
                                       instruction % kStepsPerBox));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
    }
    cute::warpgroup_wait<0>();
  }

  // The codes in bits 0-3 and 16-19, as a bfloat16 pair. E2M1 moves as in `spread_e2m1_pair`.
  __device__ static uint32_t upcast(uint32_t codes) {
    if constexpr (kElement == kS4) return upcast_int4_halves<kBF16>(codes);
    const uint32_t small = (codes & 0x000f000fu) * (1 << 6 | 1 << 12) & 0x81c081c0u;
    return multiply_pairs(small, power_pair(253));
  }

  Stage stages_[kStages];
  Scales scales_[kStages];
  Pipeline<kStages> pipeline_;
};

}  // namespace

void launch_hopper_transposed(const Gemm& gemm, cudaStream_t stream) {
  const DType scale = gemm.b.scales.dtype;
  if (scale == kBF16) return TransposedCta<kS4, 32>::launch<kBF16>(gemm, stream);
  if (scale == kE4M3) return TransposedCta<kE2M1, 16>::launch<kE4M3>(gemm, stream);
  TransposedCta<kE2M1, 32>::launch<kE8M0>(gemm, stream);
}

}  // namespace sgmm
