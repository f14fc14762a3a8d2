// Converts the tokens once for all CTAs of a streaming GEMM, when a CTA cannot keep its own in
// shared memory.
#include <algorithm>

#include "common/groups.cuh"
#include "common/launch.h"
#include "gemm/stream/token_format.cuh"
#include "pipeline/pdl.cuh"

namespace sgmm::stream {
namespace {

using enum DType;

constexpr int kThreads = 256;

__device__ bool is_live(const StreamedGemm& gemm, int row) {
  const Bounds& bounds = gemm.bounds;
  if (gemm.ids) return gemm.rows_per_token > 1 || unsigned(gemm.ids[row]) < bounds.groups;
  return span_of_all_groups(bounds).holds(row);
}

template <int kStepK>
__global__ void __launch_bounds__(kThreads)
    convert_tokens(const __grid_constant__ StreamedGemm gemm, float factor) {
  constexpr int kChunks = kStepK / 8;
  // The GEMM reads every input but the tokens as soon as it starts, so those inputs must be
  // complete before it may. In a chain, the previous GEMM has seen to that.
  if (!gemm.chained) pdl_wait();
  pdl_launch_dependents();
  const Operand& a = gemm.a;
  const unsigned steps = ceil_div(a.k, kStepK), chunk_index = threadIdx.x % kChunks;
  const unsigned token_step = blockIdx.x * (kThreads / kChunks) + threadIdx.x / kChunks;
  const int row = token_step / steps, k = token_step % steps * kStepK + 8 * chunk_index;
  const bool live = row < a.rows && is_live(gemm, row);
  pdl_wait();
  uint4 chunk{};
  if (live && k < a.k) {
    const int64_t index = (int64_t{row} * a.k + k) / 8;
    if (is_fp8(a.dtype)) {
      const uint2 codes = static_cast<const uint2*>(a.data)[index];
      chunk = {codes.x, codes.y};
    } else {
      chunk = static_cast<const uint4*>(a.data)[index];
    }
    if (a.scales.present()) {
      factor *=
          static_cast<const float*>(a.scales.values)[int64_t{row} * a.scales.cols + k / kBlockK];
    }
  }
  const float scale = convert_chunk<(kStepK > kBlockK), kBF16, kE4M3, kF16, kE5M2>(
      chunk, a.dtype, gemm.token_block);
  const float second = __shfl_down_sync(kWholeWarp, scale * factor, kChunksPerBlock);
  if (!live) return;
  const ConvertedTokens converted(gemm, kStepK);
  converted.chunks[uint64_t{token_step} * kChunks + chunk_index] = chunk;
  if (chunk_index == 0) converted.scales[token_step] = {scale * factor, second};
}

template <int kStepK>
void launch_for_step(const StreamedGemm& gemm, float factor, cudaStream_t stream) {
  const int64_t token_steps = int64_t{gemm.a.rows} * ceil_div(gemm.a.k, kStepK);
  require(token_steps < (1 << 30), "the GEMM has too many tokens to convert");
  launch<convert_tokens<kStepK>, Target::kAnyGpu, Start::kEarly>(
      ceil_div(token_steps, kThreads / (kStepK / 8)), kThreads, 0, stream, gemm, factor);
}

}  // namespace

void launch_conversion(const StreamedGemm& gemm, int step_k, float factor, cudaStream_t stream) {
  (step_k == kBlockK ? launch_for_step<kBlockK> : launch_for_step<2 * kBlockK>)(gemm, factor,
                                                                                stream);
}

}  // namespace sgmm::stream
