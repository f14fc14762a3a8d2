// The streaming GEMM, for every GPU. A CTA multiplies a run of one group's tokens by one tile of
// weights after another. It swaps A and B, so that an mma.sync is only eight tokens wide, and
// applies every scale to float32 partial sums.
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

constexpr int kStages = 3, kStretchSteps = 8;
// The next kernel starts up during this many steps before the end, and fetches this many into L2.
constexpr int kLeadSteps = 6, kPrefetchedSteps = 3;

struct Plan {
  RunLength run_length;
  int token_bytes, token_lines, tiles, zeroing_ctas;
  int least_stretch;  // of tiles that a CTA takes in a row, if it has so many
  bool resident;      // see `TokenFeed`
  bool early;         // whether the previous kernel writes only the tokens
};

// The stages of weights, then the tokens, then the tables of `Runs`.
extern __shared__ __align__(128) uint8_t shared_memory[];

// Multiplies a run of tokens by the tiles from `tile` up to column `end`. The weights flow on from
// one tile to the next, and the tokens stay if they fit. `is_first` and `is_last` say where this
// lies in the CTA's work.
template <class Format>
__device__ void multiply_run(const StreamedGemm& gemm, const Plan& plan, Runs& runs,
                             const TokenRun& run, Tile tile, int end, bool is_first, bool is_last) {
  const int count = uniform(run.size), steps = ceil_div(gemm.a.k, Format::kStageK);
  const bool resident = Format::kQuantized && plan.resident, waits = is_first && plan.early;
  WeightFeed<Format> weights(gemm, tile, end);
  ScaleFeed<Format> scales(gemm, tile);
  const auto start_weights = [&] {
    scales.read_next();
#pragma unroll 1
    for (int slot = 0; slot < kStages - 1; ++slot)
      weights.fetch(shared_memory + slot * kWeightBytes);
    // Memory need not idle while the previous kernel ends.
    if (!Format::kMnMajor && waits) weights.prefetch(kPrefetchedSteps);
  };
  // Loads land in order, so tokens that are to be converted go first if they can.
  const bool tokens_first = resident && !waits;
  if (!tokens_first) start_weights();
  runs.list_rows(run);
  TokenFeed<Format> tokens(gemm, runs, count, shared_memory + kStages * kWeightBytes,
                           plan.token_lines);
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
  for (int slot = 0; slot < kStages - 1; ++slot) {
    if (!resident) tokens.fetch(slot * plan.run_length.rows, steps);
    cp_async_commit();
  }
#pragma unroll 1
  for (int slot = 0, free_slot = kStages - 1; tile.col < end; tile.col += Tile::cols(gemm)) {
    const bool is_final = is_last && tile.col + Tile::cols(gemm) >= end;
    const int launching_step = is_final ? max(steps - kLeadSteps, 0) : -1;
    const Epilogue epilogue(gemm, tile);
    Accumulator acc = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto of_weights = scales.take();
      cp_async_wait<kStages - 2>();
      __syncthreads();
      weights.fetch(shared_memory + free_slot * kWeightBytes);
      if (!resident) tokens.fetch(free_slot * plan.run_length.rows, steps);
      cp_async_commit();
      if (step == launching_step) pdl_launch_dependents();
      const Step<Format> operands{
          shared_memory + slot * kWeightBytes, of_weights,
          tokens.lines(resident ? step * count : slot * plan.run_length.rows)};
      if (count <= 8) {
        operands.template multiply<1>(acc);
      } else if (count <= 16) {
        operands.template multiply<2>(acc);
      } else if (count <= 24) {
        operands.template multiply<3>(acc);
      } else {
        operands.template multiply<4>(acc);
      }
      free_slot = slot;
      slot = slot == kStages - 1 ? 0 : slot + 1;
    }
    epilogue.finish(acc, runs, count);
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
  Runs runs(gemm, plan.run_length, shared_memory + kStages * kWeightBytes + plan.token_bytes);
  const unsigned items = uniform(runs.count()) * plan.tiles;  // each is one tile for one run
  // With all places taken, the next kernel gets each as soon as it is free.
  if (items > ctas) pdl_launch_dependents();
  // Where memory is the limit, fewer CTAs that end together do better.
  const unsigned most = max(ceil_div(items, ctas), 1u);
  const int used = Format::kPacked ? ctas : ceil_div(items, most);
  // In each round, a CTA takes a stretch of items, and stretches differ by at most one.
  const int stretches = cta < used ? used * max(most / plan.least_stretch, 1u) : 0;
  const int each = items / max(stretches, 1), longer = items - each * stretches;
#pragma unroll 1
  for (int stretch = cta; stretch < stretches; stretch += used) {
    const int first = stretch * each + min(stretch, longer),
              end = first + each + (stretch < longer);
#pragma unroll 1
    for (int item = first; item < end;) {
      const int index = unsigned(item) / plan.tiles, of_run = index * plan.tiles;
      const int next = min(of_run + plan.tiles, end);
      const TokenRun run = runs.find(index);
      multiply_run<Format>(gemm, plan, runs, run,
                           {uniform(run.group), (item - of_run) * Tile::cols(gemm)},
                           (next - of_run) * Tile::cols(gemm), item == first && stretch == cta,
                           next == end && stretch + used >= stretches);
      item = next;
    }
  }
  // The end of this kernel must imply the end of the previous one, even if it had no work.
  if (cta == 0) pdl_wait();
}

template <class Format>
Plan make_plan(const StreamedGemm& gemm, int token_bytes) {
  const int lines = TokenFeed<Format>::lines_in(token_bytes), rows = gemm.bounds.rows;
  const int steps = ceil_div(gemm.a.k, Format::kStageK);
  // More than 16 resident tokens would make a few CTAs much slower than the rest.
  const int capacity = std::min((lines - kSpareLines) / steps, 16);
  const bool seldom_overflows =
      gemm.a.rows <= capacity || int64_t{5} * rows <= 3 * capacity * gemm.bounds.groups;
  const bool resident =
      Format::kQuantized && bits_of(gemm.a.dtype) == 16 && capacity >= 2 && seldom_overflows;
  const int run_length = resident ? capacity : std::min(lines / kStages / 8 * 8, kLongestRun);
  require(run_length >= 2, "the GPU has too little shared memory");
  // Short stretches spread long runs over the CTAs, but each starts with an empty pipeline.
  // MN-major tiles share lines of memory, so they run side by side.
  const int least_stretch = Format::kMnMajor ? 1
                            : resident       ? INT_MAX
                                             : ceil_div(kStretchSteps, steps);
  const int64_t out_bytes = bytes_of(gemm.out_dtype, int64_t{rows} * gemm.out_pitch);
  return {.run_length = RunLength(run_length),
          .token_bytes = token_bytes,
          .token_lines = lines,
          .tiles = ceil_div(gemm.cols, Tile::cols(gemm)),
          .zeroing_ctas = gemm.zero_padding ? int(std::clamp<int64_t>(out_bytes >> 18, 1, 64)) : 0,
          .least_stretch = least_stretch,
          .resident = resident,
          .early = gemm.chained || (Format::kQuantized && !resident)};
}

template <class Format>
void launch_format(const StreamedGemm& gemm, cudaStream_t stream) {
  // Two CTAs share an SM if each then has room for the most groups and choices.
  const int of_sm = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  const int ctas_per_sm = of_sm >= 160 << 10 ? 2 : 1;
  const int share = of_sm / ctas_per_sm - device_attribute(cudaDevAttrReservedSharedMemoryPerBlock);
  const int fixed = kStages * kWeightBytes + Runs::shared_bytes(gemm), rows = gemm.bounds.rows;
  const Plan plan = make_plan<Format>(gemm, (share - fixed) / 128 * 128);
  const int64_t most_runs = std::min(rows, gemm.bounds.groups + rows / plan.run_length.rows);
  const int64_t most_items = most_runs * plan.tiles;
  require(most_items < (1 << 30), "the GEMM has more than 2^30 tiles");
  if (Format::kQuantized && !plan.resident) {
    launch_conversion(gemm, Format::kStageK, Format::kShortfall, stream);
  }
  const int places = ctas_per_sm * device_attribute(cudaDevAttrMultiProcessorCount);
  launch<streamed<Format>, Target::kAnyGpu, Start::kEarly>(
      std::min<int64_t>(most_items, places) + plan.zeroing_ctas, kThreads, share, stream, gemm,
      plan);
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
  return suits_tokens && a.planes * b.planes == 1 && b.batch <= kMostStreamedGroups &&
         with_weight_format(b, [](auto) {});
}

int64_t streamed_scratch_words(int rows, int k) {
  // The larger of the two steps needs no more for every two blocks.
  return int64_t{rows} * ceil_div(k, 2 * kBlockK) * 2 * (2 * kBlockK + sizeof(Units)) / 4;
}

void launch_streamed(const StreamedGemm& gemm, cudaStream_t stream) {
  with_weight_format(gemm.weights[0].b,
                     [&](auto format) { launch_format<decltype(format)>(gemm, stream); });
}

void launch_mma_decode(const Gemm& gemm, cudaStream_t stream) {
  const GroupVector& bias = gemm.bias;
  const StreamedWeights weights{gemm.b, {bias.values, kF32, bias.group_stride, bias.row_stride}};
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
