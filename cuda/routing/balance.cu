// The balance loss and its sums over tokens, as backends/xla/router.py defines them. A warp takes
// one token at a time. Each CTA adds up its own tokens, and a second kernel adds up the CTAs, whose
// last CTA computes the loss. The order of the additions depends on the shapes alone.
#include <algorithm>
#include <cuda/atomic>

#include "common/launch.h"
#include "common/vectors.cuh"
#include "routing/scores.cuh"

namespace sgmm {
namespace {

constexpr int kWarps = 8, kMostCtas = 512, kFinishingWarps = 32;
static_assert(32 * kFinishingWarps >= kMostRoutedExperts);

// How many CTAs of the second kernel are done. The rest of the scratch holds the CTAs' sums.
__device__ int& finished_ctas(const Balance& job) { return job.scratch[0]; }

// Lane l has the experts l, l + 32 and so on. CTA i writes row i of `sums`.
template <int kPerLane>
__global__ void __launch_bounds__(32 * kWarps)
    sum_tokens(const __grid_constant__ Balance job, const LoadSums sums) {
  __shared__ float warp_shares[kWarps][32 * kPerLane];
  __shared__ int counts[32 * kPerLane], live_tokens;
  const int warp = threadIdx.x / 32;
  for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x) counts[expert] = 0;
  if (threadIdx.x == 0) live_tokens = 0;
  if (threadIdx.x == 0 && blockIdx.x == 0) finished_ctas(job) = 0;
  __syncthreads();

  float shares[kPerLane] = {};
  for (int64_t token = blockIdx.x * kWarps + warp; token < job.tokens;
       token += gridDim.x * kWarps) {
    float values[kPerLane];
    with_plain_format(job.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int expert = 32 * i + lane_index();
        values[i] = expert < job.experts
                        ? read_number<type.value>(job.logits, token * job.experts + expert)
                        : -INFINITY;
      }
    });
    const auto id_at = [&](int j) -> unsigned {
      return j < job.k ? job.ids[token * job.k + j] : -1;
    };
    const unsigned first_id = id_at(lane_index());
    float largest = -INFINITY, inverse = 0.f;
#pragma unroll
    for (float& value : values) {
      value = log_score_of(without_infinity(value), job.scoring);
      largest = max_nan(largest, value);
    }
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2)
      largest = max_nan(largest, __shfl_xor_sync(kWholeWarp, largest, lanes));

    bool has_expert = false;
    for (int j = lane_index(); j < job.k && largest != -INFINITY; j += 32) {
      const unsigned id = j < 32 ? first_id : id_at(j);
      if (id >= job.experts) continue;
      atomicAdd(counts + id, 1);
      has_expert = true;
    }
    const bool is_live = __any_sync(kWholeWarp, has_expert);
    if (is_live) {
      float total = 0.f;
#pragma unroll
      for (float& value : values) total += value = expf(value - largest);
      inverse = 1.f / sum_in_lanes<32>(total);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) shares[i] = fmaf(values[i], inverse, shares[i]);
    }
    if (lane_index() > 0) continue;
    if (is_live) atomicAdd(&live_tokens, 1);
    job.largest[token] = is_live ? largest : 0.f;
    job.inverse[token] = inverse;
  }

#pragma unroll
  for (int i = 0; i < kPerLane; ++i) warp_shares[warp][32 * i + lane_index()] = shares[i];
  __syncthreads();
  for (int expert = threadIdx.x; expert < job.experts; expert += blockDim.x) {
    float share = 0.f;
#pragma unroll
    for (const auto& of_warp : warp_shares) share += of_warp[expert];
    sums.shares[blockIdx.x * job.experts + expert] = share;
    sums.counts[blockIdx.x * job.experts + expert] = counts[expert];
  }
  if (threadIdx.x == 0) sums.live_tokens[blockIdx.x] = live_tokens;
}

// Computes the slopes and the loss from the complete sums, with a thread for each expert. Other
// CTAs of the same launch wrote those, so the loads bypass L1.
__device__ void write_loss(const Balance& job) {
  __shared__ float2 of_warps[kFinishingWarps];
  const int expert = threadIdx.x;
  const float load = expert < job.experts ? __ldcg(job.sums.counts + expert) : 0.f;
  const float share = expert < job.experts ? __ldcg(job.sums.shares + expert) : 0.f;
  const float live_tokens = __ldcg(job.sums.live_tokens);
  const float2 of_warp{sum_in_lanes<32>(load), sum_in_lanes<32>(load * share)};
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  const float choices = sum_in_lanes<32>(of_warps[lane_index()].x);
  const float product = sum_in_lanes<32>(of_warps[lane_index()].y);
  const float factor = job.experts / fmaxf(choices * live_tokens, 1.f);
  if (expert < job.experts) job.slopes[expert] = load * factor;
  if (expert == 0) *job.loss = product * factor;
}

// A CTA adds up the `rows` rows of `parts` for 32 experts, each warp taking every 32nd row. The
// count of live tokens is treated as that of one more expert.
__global__ void __launch_bounds__(32 * kFinishingWarps)
    sum_ctas(const __grid_constant__ Balance job, const LoadSums parts, const int rows) {
  __shared__ float warp_shares[kFinishingWarps][32];
  __shared__ int warp_counts[kFinishingWarps][32];
  const int warp = threadIdx.x / 32, expert = 32 * blockIdx.x + lane_index(), experts = job.experts;
  float share = 0.f;
  int count = 0;
#pragma unroll
  for (int first = 0; first < kMostCtas; first += kFinishingWarps) {
    const int row = first + warp, at = row * experts + expert;
    const int* own_count = expert < experts ? parts.counts + at : parts.live_tokens + row;
    share += row < rows && expert < experts ? parts.shares[at] : 0.f;
    count += row < rows ? *own_count : 0;
  }
  warp_shares[warp][lane_index()] = share;
  warp_counts[warp][lane_index()] = count;
  __syncthreads();
  bool is_last = false;
  if (warp == 0) {
#pragma unroll
    for (int other = 1; other < kFinishingWarps; ++other) {
      share += warp_shares[other][lane_index()];
      count += warp_counts[other][lane_index()];
    }
    if (expert < experts) job.sums.shares[expert] = share, job.sums.counts[expert] = count;
    if (expert == experts) *job.sums.live_tokens = count;
    __syncwarp();
    const cuda::atomic_ref<int, cuda::thread_scope_device> finished(finished_ctas(job));
    is_last =
        lane_index() == 0 && finished.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1;
  }
  if (__syncthreads_or(is_last)) write_loss(job);
}

int ctas_for(int tokens) { return std::min(ceil_div(tokens, kWarps), kMostCtas); }

template <int kPerLane>
void launch_sum_tokens(const Balance& job, const LoadSums& sums, cudaStream_t stream) {
  if constexpr (32 * kPerLane < kMostRoutedExperts) {
    if (job.experts > 32 * kPerLane) return launch_sum_tokens<2 * kPerLane>(job, sums, stream);
  }
  launch<sum_tokens<kPerLane>>(ctas_for(job.tokens), 32 * kWarps, 0, stream, job, sums);
}

}  // namespace

int64_t balance_scratch_words(int tokens, int experts) {
  return 1 + int64_t{ctas_for(tokens)} * (2 * experts + 1);
}

void launch_balance(const Balance& job, cudaStream_t stream) {
  const int ctas = ctas_for(job.tokens), words = ctas * job.experts;
  int* const first = job.scratch + 1;
  const LoadSums parts{first, reinterpret_cast<float*>(first + words), first + 2 * words};
  launch_sum_tokens<4>(job, parts, stream);
  launch<sum_ctas>(ceil_div(job.experts + 1, 32), 32 * kFinishingWarps, 0, stream, job, parts,
                   ctas);
}

}  // namespace sgmm
