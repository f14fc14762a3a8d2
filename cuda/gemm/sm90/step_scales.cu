#include <algorithm>

#include "common/groups.cuh"
#include "common/launch.h"
#include "gemm/sm90/step_scales.h"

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
#pragma unroll 4
  for (int i = threadIdx.x; i < max(lines, 0) * steps; i += kThreads) {
    patch[i % steps][i / steps] = __ldg(from + int64_t{i / steps} * source.cols + i % steps);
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
    arrange(const __grid_constant__ Product product, const Transposition a, const Transposition b) {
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

BothStepScales arrange_scales(const Product& product, cudaStream_t stream) {
  float* const scratch = reinterpret_cast<float*>(product.scratch);
  float* free = scratch + 4;
  const Transposition a = plan(product.a, free), b = plan(product.b, free);
  require(free - scratch <= product.scratch_words, "'scratch' is too small for the scales");
  launch(arrange, std::max<int64_t>(a.patches + b.patches, 1), kThreads, 0, stream, product, a, b);
  return {result_of(a), result_of(b)};
}

}  // namespace sgmm::sm90
