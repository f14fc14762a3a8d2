// The router: one warp scores a token's experts, chooses the best, and gives them their weights.
// It computes what backends/xla/router.py defines.
#include <cfloat>

#include "common/launch.h"
#include "common/vectors.cuh"
#include "pipeline/pdl.cuh"
#include "routing/scores.cuh"

namespace sgmm {
namespace {

constexpr int kWarps = 4;

// An integer that orders as the number does. Both zeros are equal, and NaN is the largest.
__device__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.f);
  return isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ float value_of(uint32_t key) {
  return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

// A key, and below it the complement of its index. Of equal keys, the first so ranks highest.
using Rank = uint64_t;
constexpr Rank kAboveAll = ~Rank{0};

__device__ Rank rank_of(uint32_t key, int index) { return Rank{key} << 32 | (0xfffffffeu - index); }

// Removes the largest of the warp's keys, and returns its index. Of equal keys the first wins. Key
// i of a lane has the index 32 * i + lane, and a key of 0 is absent.
template <int kCount>
__device__ int take_best(uint32_t (&keys)[kCount]) {
  uint32_t own = 0;
  unsigned own_index = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (keys[i] > own) own = keys[i], own_index = 32 * i + lane_index();
  }
  const bool is_best = own == __reduce_max_sync(kWholeWarp, own);
  const unsigned index = __reduce_min_sync(kWholeWarp, is_best ? own_index : ~0u);
#pragma unroll
  for (int i = 0; i < kCount; ++i) keys[i] = index == 32 * i + lane_index() ? 0 : keys[i];
  return index;
}

// The softmax of `count` values in shared memory. If all are minus infinity, it gives zeros.
class Softmax {
 public:
  // The whole warp must call it.
  __device__ Softmax(const float* values, int count) {
    uint32_t largest = key_of(-INFINITY);
    for (int i = lane_index(); i < count; i += 32) largest = max(largest, key_of(values[i]));
    largest_ = value_of(__reduce_max_sync(kWholeWarp, largest));
    if (largest_ == -INFINITY) largest_ = 0.f;
    for (int i = lane_index(); i < count; i += 32) sum_ += expf(values[i] - largest_);
    sum_ = sum_in_lanes<32>(sum_);
  }

  __device__ float operator()(float value) const {
    return sum_ == 0.f ? 0.f : expf(value - largest_) / sum_;
  }

 private:
  float largest_, sum_ = 0.f;
};

__device__ float score_of(float logit, Scoring scoring, const Softmax& softmax) {
  if (scoring == Scoring::kSoftmax) return softmax(logit);
  if (scoring == Scoring::kSigmoid) return 1.f / (1.f + expf(-logit));
  return logit < kSoftplusTail ? expf(logit / 2) : sqrtf(softplus(logit));
}

// Gives each group the key of the sum of its best scores. Four lanes share a group.
__device__ void find_worths(const Router& router, const uint32_t* keys, uint32_t* worths) {
  const int size = router.experts / router.groups;
  for (int first = 0; first < router.groups; first += 8) {
    const int group = first + lane_index() / 4, count = group < router.groups ? size : 0;
    float worth = 0.f;
    Rank previous = kAboveAll;
    for (int taken = 0; taken < router.group_best; ++taken) {
      Rank best = 0;
#pragma unroll 4
      for (int i = lane_index() % 4; i < count; i += 4) {
        const Rank rank = rank_of(keys[group * size + i], i);
        if (rank < previous) best = max(best, rank);
      }
      best = max(best, __shfl_xor_sync(kWholeWarp, best, 1));
      previous = max(best, __shfl_xor_sync(kWholeWarp, best, 2));
      worth += value_of(previous >> 32);
    }
    if (count && lane_index() % 4 == 0) worths[group] = key_of(worth);
  }
}

// Gives the experts outside the best groups a key of minus infinity. `worths` is scratch.
__device__ void keep_best_groups(const Router& router, uint32_t* keys, uint32_t* worths) {
  find_worths(router, keys, worths);
  __syncwarp();
  const int size = router.experts / router.groups;
  for (int group = lane_index() / 4; group < router.groups; group += 8) {
    const Rank own = rank_of(worths[group], group);
    int better = 0;
#pragma unroll 4
    for (int other = 0; other < router.groups; ++other) {
      better += rank_of(worths[other], other) > own;
    }
#pragma unroll 4
    for (int i = lane_index() % 4; i < size; i += 4) {
      uint32_t& key = keys[group * size + i];
      key = better < router.top_groups ? max(key, key_of(-FLT_MAX)) : key_of(-INFINITY);
    }
  }
  __syncwarp();
}

// Writes the indices of the `k` largest of at most 32 * kPerLane keys to `ids`, best first.
template <int kPerLane>
__device__ void choose(const uint32_t* keys, int count, int k, int* ids) {
  uint32_t own[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    own[i] = 32 * i + lane_index() < count ? keys[32 * i + lane_index()] : 0;
  }
#pragma unroll 1
  for (int j = 0; j < k; ++j) {
    const int best = take_best(own);
    if (lane_index() == 0) ids[j] = best;
  }
}

// Each warp has three arrays of one word for each expert.
extern __shared__ uint32_t shared_memory[];

__global__ void __launch_bounds__(32 * kWarps) route(const __grid_constant__ Router router) {
  const int warp = threadIdx.x / 32, experts = router.experts, k = router.k;
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp;
  uint32_t* const keys = shared_memory + 3 * experts * warp;
  float* const logits = reinterpret_cast<float*>(keys + experts);
  int* const ids = reinterpret_cast<int*>(keys + 2 * experts);
  pdl_launch_dependents();
  pdl_wait();
  if (token >= router.tokens) return;

  with_plain_format(router.dtype, [&](auto type) {
#pragma unroll 4
    for (int expert = lane_index(); expert < experts; expert += 32) {
      logits[expert] =
          without_infinity(read_number<type.value>(router.logits, token * experts + expert));
    }
  });
  // Without a bias or groups the logits are ranked. They have no ties from underflow.
  const bool ranks_scores = router.bias || router.groups;
  const bool needs_softmax =
      router.scoring == Scoring::kSoftmax && (ranks_scores || !router.normalize);
  const Softmax softmax(logits, needs_softmax ? experts : 0);

  if (router.replayed) {
    for (int j = lane_index(); j < k; j += 32) {
      const int id = router.replayed[token * k + j];
      ids[j] = unsigned(id) < experts ? id : -1;
    }
  } else {
#pragma unroll 4
    for (int expert = lane_index(); expert < experts; expert += 32) {
      const float bias = router.bias ? __ldg(router.bias + expert) : 0.f, logit = logits[expert];
      // A fused multiply-add would round otherwise than the plain-JAX path does.
      keys[expert] =
          key_of(ranks_scores ? __fadd_rn(score_of(logit, router.scoring, softmax), bias) : logit);
    }
    __syncwarp();
    if (router.groups) keep_best_groups(router, keys, reinterpret_cast<uint32_t*>(ids));
    if (experts <= 128) {
      choose<4>(keys, experts, k, ids);
    } else if (experts <= 256) {
      choose<8>(keys, experts, k, ids);
    } else if (experts <= 512) {
      choose<16>(keys, experts, k, ids);
    } else {
      choose<kMostRoutedExperts / 32>(keys, experts, k, ids);
    }
  }
  __syncwarp();

  // The keys are no longer needed, so their memory takes the weights.
  float* const weights = reinterpret_cast<float*>(keys);
  const int64_t first_result = token * (k + router.shared);
  const bool is_masked = router.mask && !router.mask[token];
  for (int j = lane_index(); j < k; j += 32) {
    const int id = is_masked ? -1 : ids[j];
    router.ids[first_result + j] = id;
    if (router.normalize) {
      weights[j] = id < 0 ? -INFINITY : log_score_of(logits[id], router.scoring);
    } else {
      weights[j] = id < 0 ? 0.f : score_of(logits[id], router.scoring, softmax);
    }
  }
  const Softmax normalized(weights, router.normalize ? k : 0);
  for (int j = lane_index(); j < k; j += 32) {
    router.weights[first_result + j] =
        router.scale * (router.normalize ? normalized(weights[j]) : weights[j]);
  }
  for (int j = lane_index(); j < router.shared; j += 32) {
    router.ids[first_result + k + j] = experts + j;
    router.weights[first_result + k + j] = 1.f;
  }
}

}  // namespace

void launch_route(const Router& router, cudaStream_t stream) {
  // Even the most experts need no more than the 48 KiB that any kernel may have.
  static_assert(kWarps * 3 * kMostRoutedExperts * sizeof(uint32_t) <= 48 << 10);
  const int shared_bytes = kWarps * 3 * router.experts * sizeof(uint32_t);
  launch<route, Target::kAnyGpu, Start::kEarly>(ceil_div(router.tokens, kWarps), 32 * kWarps,
                                                shared_bytes, stream, router);
}

}  // namespace sgmm
