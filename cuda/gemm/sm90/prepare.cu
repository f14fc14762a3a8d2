#include <algorithm>

#include "common/groups.cuh"
#include "common/launch.h"
#include "gemm/sm90/converted/survey.cuh"
#include "gemm/sm90/prepare.h"
#include "pipeline/pdl.cuh"

namespace sgmm::sm90 {
namespace {

// A CTA transposes a patch of `kThreads` rows by `kSteps` steps, and each thread takes one row.
constexpr int kThreads = 256, kSteps = 16;

struct Transposition {
  BlockScales source;
  bool by_step;  // the source is [steps, rows] already, and only lacks the pitch
  Gather gather;
  float* target;
  int pitch;
  int64_t patches;
};

// Reads `steps` scales of a row, which are `stride` apart, a `Vector` at a time.
template <class Vector>
__device__ void read_row(float (&values)[kSteps], const float* from, int steps, int stride = 1) {
  constexpr int kWidth = sizeof(Vector) / sizeof(float);
#pragma unroll
  for (int i = 0; i < kSteps; i += kWidth) {
    const Vector vector =
        i < steps ? *reinterpret_cast<const Vector*>(from + i * stride) : Vector{};
    memcpy(values + i, &vector, sizeof(vector));
  }
}

__device__ void transpose(const Transposition& job, unsigned index, Span live) {
  const BlockScales& source = job.source;
  const unsigned across = ceil_div(source.cols, kSteps), down = ceil_div(source.rows, kThreads);
  const int64_t matrix = index / across / down;
  const int step = index % across * kSteps,
            target_row = index / across % down * kThreads + threadIdx.x;
  // The GEMM copies scales in aligned groups of four rows, so each such group is written whole.
  if (target_row < (live.start & ~3) || (target_row & ~3) >= live.end()) return;
  bool exists = live.holds(target_row);
  unsigned row = target_row;
  if (exists && job.gather.present()) {
    row = job.gather.rows[target_row];
    exists = row < job.gather.source_rows;
  }
  const int steps = min(source.cols - step, kSteps);
  const int64_t first =
      job.by_step ? int64_t{step} * source.rows + row : int64_t{row} * source.cols + step;
  const float* from =
      static_cast<const float*>(source.values) + matrix * source.rows * source.cols + first;
  const bool aligned =
      !job.by_step && source.cols % 4 == 0 && reinterpret_cast<uintptr_t>(source.values) % 16 == 0;
  float values[kSteps];
  aligned ? read_row<float4>(values, from, exists ? steps : 0)
          : read_row<float>(values, from, exists ? steps : 0, job.by_step ? source.rows : 1);
  float* to = job.target + (matrix * source.cols + step) * job.pitch + target_row;
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    if (i < steps) to[int64_t{i} * job.pitch] = values[i];
  }
}

__device__ Span live_rows(const Gemm& gemm, const Transposition& a) {
  return gemm.grouping == Grouping::kM ? span_of_all_groups(gemm.bounds) : Span{0, a.source.rows};
}

__device__ void wait_and_reset_counter(const Gemm& gemm) {
  pdl_launch_dependents();
  pdl_wait();
  if (blockIdx.x == 0 && threadIdx.x == 0) *gemm.scratch = 0;
}

__global__ void __launch_bounds__(kThreads)
    prepare(const __grid_constant__ Gemm gemm, const Transposition a, const Transposition b) {
  wait_and_reset_counter(gemm);
  if (blockIdx.x < a.patches) {
    transpose(a, blockIdx.x, live_rows(gemm, a));
  } else if (blockIdx.x < a.patches + b.patches) {
    transpose(b, blockIdx.x - a.patches, {0, b.source.rows});
  }
}

// The same for MXFP4 weights, whose scales are surveyed and not transposed.
__global__ void __launch_bounds__(kThreads)
    prepare_mxfp4(const __grid_constant__ Gemm gemm, const Transposition a, Passes* passes) {
  const int panel = blockIdx.x - a.patches;
  wait_and_reset_counter(gemm);
  if (panel < 0) return transpose(a, blockIdx.x, live_rows(gemm, a));
  survey_panel<kThreads>(gemm, panel, passes[panel]);
}

Transposition plan(const Operand& operand, float* target) {
  const BlockScales& scales = operand.scales;
  if (transposed_words(operand) == 0) return {scales, false, {}, nullptr, pitch_of(scales), 0};
  return {scales,
          is_transposed(operand),
          operand.gather,
          target,
          pitch_of(scales),
          int64_t{operand.batch} * ceil_div(scales.rows, kThreads) * ceil_div(scales.cols, kSteps)};
}

StepScales result_of(const Transposition& job) {
  return {job.target ? job.target : static_cast<const float*>(job.source.values), job.source.cols,
          job.pitch};
}

}  // namespace

BothStepScales prepare_gemm(const Gemm& gemm, bool with_scales, cudaStream_t stream) {
  Transposition a{}, b{};
  if (with_scales) {
    float* const room = reinterpret_cast<float*>(gemm.scratch) + kCounterWords;
    a = plan(gemm.a, room);
    b = plan(gemm.b, room + transposed_words(gemm.a));
  }
  if (with_scales && gemm.b.dtype == DType::kE2M1) {
    const int64_t ctas = a.patches + int64_t{gemm.b.batch} * panels_per_group(gemm);
    launch<prepare_mxfp4, Target::kHopper>(ctas, kThreads, 0, stream, gemm, a,
                                           passes_in_scratch(gemm));
  } else {
    const int64_t ctas = std::max<int64_t>(a.patches + b.patches, 1);
    launch<prepare, Target::kHopper>(ctas, kThreads, 0, stream, gemm, a, b);
  }
  return {result_of(a), result_of(b)};
}

}  // namespace sgmm::sm90
