// Routing inside a streaming CTA. A group's rows are cut into runs of a few, and a CTA finds any
// run from the bounds or the ids alone, so no kernel has to sort them first.
#pragma once

#include "common/groups.cuh"
#include "gemm/stream/stream.h"

namespace sgmm::stream {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kLongestRun = 32;

// How many rows a run has at most, from 2 on.
struct RunLength {
  int rows;
  unsigned inverse;  // 2^32 / rows, rounded up

  explicit RunLength(int rows) : rows(rows), inverse(UINT32_MAX / rows + 1) {}
};

struct TokenRun {
  int group;
  int skipped;  // the group's rows before it
  int size;
};

// Every method is for the whole CTA.
class Runs {
 public:
  struct Shared {
    int out_rows[kLongestRun], token_rows[kLongestRun];
    int of_warps[kWarps];
    TokenRun run;
  };

  // With each group's size and each id, which follow `Shared`.
  static int shared_bytes(const StreamedGemm& gemm) {
    return sizeof(Shared) + 4 * gemm.bounds.groups + (gemm.ids ? 2 * gemm.bounds.rows : 0);
  }

  __device__ Runs(const StreamedGemm& gemm, const RunLength& length, void* shared)
      : gemm_(gemm), length_(length), shared_(*static_cast<Shared*>(shared)) {
    if (fit_in_warp()) {
      match_ids();
      return;
    }
    const Span groups = own_part(gemm.bounds.groups);
#pragma unroll 1
    for (int group = groups.start; group < groups.end(); ++group) {
      sizes()[group] = gemm.ids ? 0 : span_of(gemm.bounds, group).size;
    }
    if (gemm.ids) count_ids();
    int own_runs = 0;
#pragma unroll 1
    for (int group = groups.start; group < groups.end(); ++group) own_runs += runs_in(group);
    const int2 sums = scan_in_cta(own_runs, shared_.of_warps);
    own_ = {sums.x, own_runs};
    count_ = sums.y;
  }

  __device__ int count() const { return count_; }

  // Its barrier also ends all use of the previous run.
  __device__ TokenRun find(int index) {
    const bool is_own = index >= own_.start && index < own_.end();
    if (fit_in_warp()) {
      const int lane = __ffs(__ballot_sync(kWholeWarp, is_own)) - 1;
      const auto of_lane = [&](int value) { return __shfl_sync(kWholeWarp, value, lane); };
      __syncthreads();
      return {of_lane(choice_.group), of_lane(choice_.skipped), of_lane(choice_.size)};
    }
    if (is_own) {
      int group = own_part(gemm_.bounds.groups).start;
#pragma unroll 1
      for (index -= own_.start; index >= runs_in(group); ++group) index -= runs_in(group);
      shared_.run = {group, index * length_.rows,
                     min(sizes()[group] - index * length_.rows, length_.rows)};
    }
    __syncthreads();
    return shared_.run;
  }

  // Sets `out_row` and `token_row`.
  __device__ void list_rows(const TokenRun& run) {
    const auto list = [&](int place, int row) {
      if (place < 0 || place >= run.size) return;
      shared_.out_rows[place] = row;
      shared_.token_rows[place] = row / gemm_.rows_per_token;
    };
    if (fit_in_warp()) {
      if (threadIdx.x < 32 && choice_.group == run.group)
        list(choice_.skipped - run.skipped, threadIdx.x);
    } else if (gemm_.ids) {
      const Span choices = own_part(gemm_.bounds.rows);
      int matches = 0;
#pragma unroll 1
      for (int i = choices.start; i < choices.end(); ++i) matches += ids()[i] == run.group;
      int place = scan_in_cta(matches, shared_.of_warps).x - run.skipped;
#pragma unroll 1
      for (int i = choices.start; matches && i < choices.end(); ++i) {
        if (ids()[i] == run.group) list(place++, i);
      }
    } else {
      list(threadIdx.x, span_of(gemm_.bounds, run.group).start + run.skipped + threadIdx.x);
    }
    __syncthreads();
  }

  __device__ int out_row(int token) const { return shared_.out_rows[token]; }
  __device__ int token_row(int token) const { return shared_.token_rows[token]; }

 private:
  __device__ static Span own_part(int count) {
    const int each = ceil_div(count, kThreads), start = min(int(threadIdx.x) * each, count);
    return {start, min(each, count - start)};
  }

  __device__ int* sizes() const { return reinterpret_cast<int*>(&shared_ + 1); }
  __device__ int16_t* ids() const {
    return reinterpret_cast<int16_t*>(sizes() + gemm_.bounds.groups);
  }
  __device__ int runs_in(int group) const {
    return __umulhi(sizes()[group] + length_.rows - 1, length_.inverse);
  }

  // With a choice for each lane, every warp finds the runs alone, which saves a microsecond.
  __device__ bool fit_in_warp() const { return gemm_.ids && gemm_.bounds.rows <= 32; }

  __device__ void match_ids() {
    const unsigned id = lane_index() < gemm_.bounds.rows ? gemm_.ids[lane_index()] : -1;
    const unsigned alike = __match_any_sync(kWholeWarp, id), earlier = (1u << lane_index()) - 1;
    const int before = __popc(alike & earlier);
    choice_ = {int(id), before, min(__popc(alike) - before, length_.rows)};
    const bool starts_run =
        id < gemm_.bounds.groups && before == __umulhi(before, length_.inverse) * length_.rows;
    const unsigned starts = __ballot_sync(kWholeWarp, starts_run);
    own_ = {__popc(starts & earlier), starts_run};
    count_ = __popc(starts);
  }

  __device__ void count_ids() {
    const Span choices = own_part(gemm_.bounds.rows);
#pragma unroll 4
    for (int i = choices.start; i < choices.end(); ++i) {
      const unsigned id = gemm_.ids[i];
      ids()[i] = id < gemm_.bounds.groups ? int(id) : -1;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = choices.start; i < choices.end(); ++i) {
      if (ids()[i] >= 0) atomicAdd(sizes() + ids()[i], 1);
    }
    __syncthreads();
  }

  const StreamedGemm& gemm_;
  const RunLength& length_;
  Shared& shared_;
  Span own_;         // the runs that this thread finds
  TokenRun choice_;  // if they fit in a warp: the run that would start at this lane's choice
  int count_;
};

}  // namespace sgmm::stream
