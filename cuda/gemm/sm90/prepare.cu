#include <algorithm>

#include "common/groups.cuh"
#include "common/launch.h"
#include "gemm/sm90/prepare.h"
#include "pipeline/pdl.cuh"

namespace sgmm::sm90 {
namespace {

// The patch of one member that a block transposes.
constexpr int kLines = 128, kSteps = 32, kThreads = 256;

struct Transposition {
  BlockScales source;
  float* target;
  int pitch;
  int64_t patches;
};

__device__ void transpose(const Transposition& job, int index, Span live) {
  __shared__ float patch[kSteps][kLines + 1];
  const BlockScales& source = job.source;
  const int across = ceil_div(source.cols, kSteps), down = ceil_div(source.rows, kLines);
  const int64_t member = index / across / down;
  const int step = index % across * kSteps, top = index / across % down * kLines;
  const int line = max(top, live.start), lines = min(top + kLines, live.end()) - line;
  const int steps = min(source.cols - step, kSteps);
  const float* from =
      static_cast<const float*>(source.values) + (member * source.rows + line) * source.cols + step;
  constexpr int kWarps = kThreads / 32;
  float values[kLines / kWarps];
#pragma unroll
  for (int i = 0; i < kLines / kWarps; ++i) {
    const int own = i * kWarps + threadIdx.x / 32;
    const bool exists = own < lines && lane_index() < steps;
    values[i] = exists ? from[int64_t{own} * source.cols + lane_index()] : 0.f;
  }
#pragma unroll
  for (int i = 0; i < kLines / kWarps; ++i) {
    patch[lane_index()][i * kWarps + threadIdx.x / 32] = values[i];
  }
  __syncthreads();
  // Runs of four are read whole, so they are written whole.
  float* to = job.target + (member * source.cols + step) * job.pitch;
  for (int i = threadIdx.x; i < steps * kLines; i += kThreads) {
    const int own = top + i % kLines, place = own - line;
    if (own < (live.start & ~3) || (own & ~3) >= live.end()) continue;
    to[int64_t{i / kLines} * job.pitch + own] =
        place >= 0 && place < lines ? patch[i / kLines][place] : 0.f;
  }
}

__global__ void __launch_bounds__(kThreads)
    prepare(const __grid_constant__ Product product, const Transposition a, const Transposition b) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *product.scratch = 0;
  if (blockIdx.x < a.patches) {
    Span live{0, a.source.rows};
    if (product.ragged == Ragged::kRows) {
      live.start = span_of(product.bounds, 0).start;
      live.size = span_of(product.bounds, product.bounds.groups - 1).end() - live.start;
    }
    transpose(a, blockIdx.x, live);
  } else if (blockIdx.x < a.patches + b.patches) {
    transpose(b, blockIdx.x - a.patches, {0, b.source.rows});
  }
}

// Takes its target from the front of `scratch`. The scales of tiles are usually in order already.
Transposition plan(const Operand& operand, float*& scratch) {
  const BlockScales& scales = operand.scales;
  const int pitch = ceil_div(scales.rows, 4) * 4;
  if (scales.cols == 1 && pitch == scales.rows) return {scales, nullptr, pitch, 0};
  float* target = scratch;
  scratch += int64_t{operand.members} * scales.cols * pitch;
  return {scales, target, pitch,
          int64_t{operand.members} * ceil_div(scales.rows, kLines) * ceil_div(scales.cols, kSteps)};
}

StepScales result_of(const Transposition& job) {
  return {job.target ? job.target : static_cast<const float*>(job.source.values), job.source.cols,
          job.pitch};
}

}  // namespace

BothStepScales prepare_product(const Product& product, bool with_scales, cudaStream_t stream) {
  float* const scratch = reinterpret_cast<float*>(product.scratch);
  Transposition a{}, b{};
  if (with_scales) {
    float* free = scratch + 4;
    a = plan(product.a, free);
    b = plan(product.b, free);
    require(free - scratch <= product.scratch_words, "'scratch' is too small for the scales");
  }
  const int64_t blocks = std::max<int64_t>(a.patches + b.patches, 1);
  launch<prepare, Target::kHopper>(blocks, kThreads, 0, stream, product, a, b);
  return {result_of(a), result_of(b)};
}

}  // namespace sgmm::sm90
