// The streaming GEMM, which runs on every GPU. It swaps A and B, so that an mma.sync takes 16 rows
// of weights but only eight tokens, and it applies block scales to float32 partial sums.
//
// A work item is one token tile (token_tiles.cuh) times one weight tile (weights.cuh). Items are
// numbered with the weight tile changing fastest, and each CTA takes ranges of consecutive items.
// It thus keeps the same tokens while the weights stream past.
#include <algorithm>
#include <climits>

#include "common/launch.h"
#include "gemm/stored_formats.h"
#include "gemm/stream/epilogue.cuh"
#include "gemm/stream/multiply.cuh"
#include "pipeline/pdl.cuh"

namespace sgmm {
namespace {

using namespace stream;
using enum DType;

constexpr int kStages = 3, kMinRangeSteps = 8;
// The next kernel may start `kLeadSteps` steps before this CTA ends. While a CTA waits for the
// previous kernel, it prefetches `kPrefetchedSteps` steps of weights into L2.
constexpr int kLeadSteps = 6, kPrefetchedSteps = 3;

struct Plan {
  TileHeight tile_height;
  int token_bytes, token_smem_rows, weight_tiles, zeroing_ctas;
  int min_range;  // the fewest consecutive items that a CTA takes, if it has so many
  bool resident;  // whether the tokens stay in shared memory; see tokens.cuh
  bool early;     // whether all inputs but the tokens can be read before `pdl_wait`
};

// Shared memory holds the stages of weights, then the tokens, and then the tables of `TokenTiles`.
extern __shared__ __align__(128) uint8_t shared_memory[];

// Multiplies one token tile by the weight tiles from `tile` up to column `end`. The pipeline of
// weights does not drain between those tiles. `is_first` and `is_last` tell whether this call is
// the CTA's first or last.
template <class Format>
__device__ void multiply_token_tile(const StreamedGemm& gemm, const Plan& plan,
                                    TokenTiles& token_tiles, const TokenTile& token_tile,
                                    WeightTile tile, int end, bool is_first, bool is_last) {
  const int count = warp_uniform(token_tile.size), steps = ceil_div(gemm.a.k, Format::kStageK);
  const bool resident = Format::kQuantized && plan.resident, waits = is_first && plan.early;
  WeightLoader<Format> weights(gemm, tile, end);
  ScaleLoader<Format> scales(gemm, tile);
  const auto start_weights = [&] {
    scales.read_next();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage)
      weights.fetch(shared_memory + stage * kWeightBytes);
    // The prefetch keeps memory busy while the previous kernel ends.
    if (!Format::kMnMajor && waits) weights.prefetch(kPrefetchedSteps);
  };
  // Copies complete in order. Resident tokens still have to be converted, so they go first, unless
  // they must wait for the previous kernel.
  const bool tokens_first = resident && !waits;
  if (!tokens_first) start_weights();
  token_tiles.list_rows(token_tile);
  TokenLoader<Format> tokens(gemm, token_tiles, count, shared_memory + kStages * kWeightBytes,
                             plan.token_smem_rows);
  if (waits) pdl_wait();
  if (resident) {
    tokens.fetch_resident(steps);
    cp_async_commit();
  }
  if (tokens_first) start_weights();
  if constexpr (Format::kQuantized) {
    if (resident) {
      cp_async_wait<0>();
      tokens.convert_resident(steps);
    }
  }
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) {
    if (!resident) tokens.fetch(stage * plan.tile_height.rows, steps);
    cp_async_commit();
  }
#pragma unroll 1
  for (int stage = 0, free_stage = kStages - 1; tile.col < end;
       tile.col += WeightTile::cols(gemm)) {
    const bool is_final = is_last && tile.col + WeightTile::cols(gemm) >= end;
    const int launching_step = is_final ? max(steps - kLeadSteps, 0) : -1;
    const Epilogue epilogue(gemm, tile);
    Accumulator acc = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto weight_scales = scales.take();
      cp_async_wait<kStages - 2>();
      __syncthreads();
      weights.fetch(shared_memory + free_stage * kWeightBytes);
      if (!resident) tokens.fetch(free_stage * plan.tile_height.rows, steps);
      cp_async_commit();
      if (step == launching_step) pdl_launch_dependents();
      const Step<Format> operands{
          shared_memory + stage * kWeightBytes, weight_scales,
          tokens.step_at(resident ? step * count : stage * plan.tile_height.rows)};
      if (count <= 8) {
        operands.template multiply<1>(acc);
      } else if (count <= 16) {
        operands.template multiply<2>(acc);
      } else if (count <= 24) {
        operands.template multiply<3>(acc);
      } else {
        operands.template multiply<4>(acc);
      }
      free_stage = stage;
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    epilogue.finish(acc, token_tiles, count);
  }
  cp_async_wait_all();  // for tokens that were fetched past the last tile
}

template <class Format>
__global__ void __launch_bounds__(kThreads, 2)
    streamed(const __grid_constant__ StreamedGemm gemm, const __grid_constant__ Plan plan) {
  if (!plan.early) pdl_wait();
  const int cta = int(blockIdx.x) - plan.zeroing_ctas, ctas = gridDim.x - plan.zeroing_ctas;
  if (cta < 0) {
    fill_dead_rows(gemm.bounds, gemm.out, bytes_of(gemm.out_dtype, gemm.out_pitch), 0,
                   warp_among_ctas(plan.zeroing_ctas));
    return;
  }
  TokenTiles token_tiles(gemm, plan.tile_height,
                         shared_memory + kStages * kWeightBytes + plan.token_bytes);
  const unsigned items = warp_uniform(token_tiles.count()) * plan.weight_tiles;
  // If this grid fills the GPU, the next kernel cannot crowd it, and may be launched at once. Each
  // of its CTAs then starts as soon as one of these exits.
  if (items > ctas) pdl_launch_dependents();
  // Weights of 8 or 16 bits are bound by memory, where it is better to use fewer CTAs that all have
  // the same number of items. 4-bit weights are bound by instructions, and use every CTA.
  const unsigned max_items = max(ceil_div(items, ctas), 1u);
  const int used = Format::kPacked ? ctas : ceil_div(items, max_items);
  // The items are cut into ranges whose lengths differ by at most one, and CTAs take those in turn.
  const int ranges = cta < used ? used * max(max_items / plan.min_range, 1u) : 0;
  const int each = items / max(ranges, 1), longer = items - each * ranges;
#pragma unroll 1
  for (int range = cta; range < ranges; range += used) {
    const int first = range * each + min(range, longer), end = first + each + (range < longer);
#pragma unroll 1
    for (int item = first; item < end;) {
      const int index = unsigned(item) / plan.weight_tiles, first_item = index * plan.weight_tiles;
      const int next = min(first_item + plan.weight_tiles, end);
      const TokenTile token_tile = token_tiles.find(index);
      multiply_token_tile<Format>(
          gemm, plan, token_tiles, token_tile,
          {warp_uniform(token_tile.group), (item - first_item) * WeightTile::cols(gemm)},
          (next - first_item) * WeightTile::cols(gemm), item == first && range == cta,
          next == end && range + used >= ranges);
      item = next;
    }
  }
  // The end of this kernel must imply the end of the previous one, even if it had no work.
  if (cta == 0) pdl_wait();
}

template <class Format>
Plan make_plan(const StreamedGemm& gemm, int token_bytes) {
  const int smem_rows = TokenLoader<Format>::smem_rows_in(token_bytes), rows = gemm.bounds.rows;
  const int steps = ceil_div(gemm.a.k, Format::kStageK);
  // More than 16 resident tokens would make a few CTAs much slower than the rest.
  const int capacity = std::min((smem_rows - kSpareRows) / steps, 16);
  // A group with more tokens than that reads its weights again for each further token tile. So
  // tokens are resident only if they all fit, or if the average group fills at most 60% of a tile.
  const bool seldom_overflows =
      gemm.a.rows <= capacity || int64_t{5} * rows <= 3 * capacity * gemm.bounds.groups;
  const bool resident =
      Format::kQuantized && bits_of(gemm.a.dtype) == 16 && capacity >= 2 && seldom_overflows;
  const int tile_height =
      resident ? capacity : std::min(smem_rows / kStages / 8 * 8, kMaxTileHeight);
  require(tile_height >= 2, "the GPU has too little shared memory");
  // Short ranges spread the slow items, those with many tokens, over the CTAs, but each range
  // starts with an empty pipeline. Neighbouring MN-major tiles share cache lines, so different CTAs
  // take them at the same time.
  const int min_range = Format::kMnMajor ? 1 : resident ? INT_MAX : ceil_div(kMinRangeSteps, steps);
  const int64_t out_bytes = bytes_of(gemm.out_dtype, int64_t{rows} * gemm.out_pitch);
  return {.tile_height = TileHeight(tile_height),
          .token_bytes = token_bytes,
          .token_smem_rows = smem_rows,
          .weight_tiles = ceil_div(gemm.cols, WeightTile::cols(gemm)),
          .zeroing_ctas = gemm.zero_padding ? int(std::clamp<int64_t>(out_bytes >> 18, 1, 64)) : 0,
          .min_range = min_range,
          .resident = resident,
          .early = gemm.chained || (Format::kQuantized && !resident)};
}

template <class Format>
void launch_format(const StreamedGemm& gemm, cudaStream_t stream) {
  // Two CTAs share an SM if each then has room for the most groups and choices.
  const int sm_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  const int ctas_per_sm = sm_bytes >= 160 << 10 ? 2 : 1;
  const int share =
      sm_bytes / ctas_per_sm - device_attribute(cudaDevAttrReservedSharedMemoryPerBlock);
  const int fixed = kStages * kWeightBytes + TokenTiles::shared_bytes(gemm),
            rows = gemm.bounds.rows;
  const Plan plan = make_plan<Format>(gemm, (share - fixed) / 128 * 128);
  const int64_t max_token_tiles = std::min(rows, gemm.bounds.groups + rows / plan.tile_height.rows);
  const int64_t max_items = max_token_tiles * plan.weight_tiles;
  require(max_items < (1 << 30), "the GEMM has more than 2^30 tiles");
  if (Format::kQuantized && !plan.resident) {
    launch_conversion(gemm, Format::kStageK, Format::kUnpackCorrection, stream);
  }
  const int resident_ctas = ctas_per_sm * device_attribute(cudaDevAttrMultiProcessorCount);
  launch<streamed<Format>, Target::kAnyGpu, Start::kEarly>(
      std::min<int64_t>(max_items, resident_ctas) + plan.zeroing_ctas, kThreads, share, stream,
      gemm, plan);
}

// Calls `use` with the `Format` of `b`, and returns whether it has one.
template <class Use>
bool with_weight_format(const Operand& b, Use use) {
  if (bits_of(b.dtype) != 16) {
    return with_stored_format(b, [&]<DType kElement, DType kScale, int kScaleK>() {
      use(Format<kElement, false, kScale, kScaleK>());
    });
  }
  with_format<kBF16, kF16>(b.dtype, [&](auto type) {
    b.layout == Layout::kMnMajor ? use(Format<type.value, true>()) : use(Format<type.value>());
  });
  return true;
}

}  // namespace

bool can_stream(const Operand& a, const Operand& b) {
  const BlockScales& scales = a.scales;
  const bool suits_fp8 = !scales.present() || (scales.dtype == kF32 && scales.block_rows == 1 &&
                                               scales.block_k == kBlockK);
  const bool suits_tokens = bits_of(b.dtype) == 16
                                ? a.dtype == b.dtype
                                : bits_of(a.dtype) == 16 || (is_fp8(a.dtype) && suits_fp8);
  return suits_tokens && a.planes * b.planes == 1 && b.batch <= kMaxStreamedGroups &&
         with_weight_format(b, [](auto) {});
}

int64_t streamed_scratch_words(int rows, int k) {
  // This is the size for steps of 128, with K rounded up to 256. Steps of 256, which 4-bit weights
  // take, need no more.
  return int64_t{rows} * ceil_div(k, 2 * kBlockK) * 2 * (2 * kBlockK + sizeof(TokenScales)) / 4;
}

void launch_streamed(const StreamedGemm& gemm, cudaStream_t stream) {
  with_weight_format(gemm.weights[0].b,
                     [&](auto format) { launch_format<decltype(format)>(gemm, stream); });
}

void launch_mma_decode(const Gemm& gemm, cudaStream_t stream) {
  const WeightColumns weights = columns_of(gemm);
  launch_streamed({.a = gemm.a,
                   .weights = {weights, weights},
                   .bounds = gemm.bounds,
                   .rows_per_token = 1,
                   .out = gemm.out,
                   .out_dtype = gemm.out_dtype,
                   .cols = gemm.b.rows,
                   .out_pitch = gemm.out_pitch,
                   .scratch = gemm.scratch,
                   .accumulate = gemm.accumulate,
                   .zero_padding = gemm.zero_padding},
                  stream);
}

}  // namespace sgmm
