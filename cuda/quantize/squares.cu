// Blockwise weights. Both axes share a square's scale, and so its elements: a CTA quantizes its
// square once, in registers, and transposes the bytes. A thread holds 8 x 8 of them.
#include "common/launch.h"
#include "quantize/pieces.cuh"

namespace sgmm {
namespace {

constexpr int kEdge = 8, kAcross = kTile / kEdge, kWarps = kQuantizeThreads / 32;

// Transposes 4 x 4 bytes.
__device__ void transpose(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  a = __byte_perm(ab_low, cd_low, 0x5410), b = __byte_perm(ab_low, cd_low, 0x7632);
  c = __byte_perm(ab_high, cd_high, 0x5410), d = __byte_perm(ab_high, cd_high, 0x7632);
}

// Stores this thread's runs of a stack of matrices of `size`, whose square starts at `corner`.
__device__ void store(const uint2 (&runs)[kEdge], const Output& output, int64_t member, int2 size,
                      int2 corner, Scale scale) {
  const int row = corner.y + fill_row() * kEdge, col = corner.x + fill_col();
  auto* first = static_cast<uint8_t*>(output.data) + (member * size.y + row) * output.pitch + col;
#pragma unroll
  for (int i = 0; i < kEdge; ++i) {
    if (row + i >= size.y || col / kPiece * kPiece >= size.x) break;
    *reinterpret_cast<uint2*>(first + int64_t{i} * output.pitch) = runs[i];
  }
  if (threadIdx.x > 0) return;
  const int64_t square_row = member * ceil_div(size.y, kTile) + corner.y / kTile;
  static_cast<uint32_t*>(output.scales)[square_row * output.scale_pitch + corner.x / kTile] =
      scale.bits;
}

template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, kType == DType::kF32 ? 2 : 4)
    quantize_squares(const __grid_constant__ Quantization job) {
  __shared__ uint2 columns[kTile][kAcross];
  __shared__ unsigned warp_maxima[kWarps];
  const unsigned strips = ceil_div(job.cols, kTile), tile = blockIdx.x / strips;
  const int64_t member = tile / job.tiles_per_member();
  const int top = tile % job.tiles_per_member() * kTile, left = blockIdx.x % strips * kTile;
  const int rows = job.bounds.rows, row = top + fill_row() * kEdge, col = left + fill_col();
  Eight<kType> values[kEdge] = {};
#pragma unroll
  for (int i = 0; i < kEdge; ++i) {
    if (row + i < rows && col < job.cols)
      values[i] =
          Eight<kType>::load(job.source.x, (member * rows + row + i) * job.source.x_pitch + col);
  }
  float amax = 0.f;
#pragma unroll
  for (int i = 0; i < kEdge; ++i) amax = larger(amax, values[i].amax());
  amax = amax_in_cta(amax, warp_maxima);
  const Scale scale = power_of_two_scale(amax, DType::kE4M3, DType::kF32);

  uint2 runs[kEdge];
#pragma unroll
  for (int i = 0; i < kEdge; ++i) runs[i] = encode_eight(values[i], scale.inverse);
  const Output &rowwise = job.outputs[kRowwise], &columnwise = job.outputs[kColumnwise];
  if (rowwise.data) store(runs, rowwise, member, {job.cols, rows}, {left, top}, scale);
  if (!columnwise.data) return;

#pragma unroll
  for (int i = 0; i < kEdge; i += 4) {
    transpose(runs[i].x, runs[i + 1].x, runs[i + 2].x, runs[i + 3].x);
    transpose(runs[i].y, runs[i + 1].y, runs[i + 2].y, runs[i + 3].y);
  }
  // The swizzle keeps both the writes and the reads free of bank conflicts.
  const int slot = fill_row() ^ fill_col() / kEdge;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    columns[fill_col() + i][slot] = {runs[i].x, runs[i + 4].x};
    columns[fill_col() + i + 4][slot] = {runs[i].y, runs[i + 4].y};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEdge; ++i) runs[i] = columns[fill_row() * kEdge + i][slot];
  store(runs, columnwise, member, {rows, job.cols}, {top, left}, scale);
}

}  // namespace

bool launch_squares(const Quantization& job, cudaStream_t stream) {
  const bool only_casts = job.source.activation.family == Activation::Family::kNone &&
                          !job.bounds.spans && !job.plain && !job.dbias;
  for (const Output& output : job.outputs) {
    if (!only_casts || (output.data && !(output.square && output.element == DType::kE4M3)))
      return false;
  }
  with_plain_format(job.source.dtype, [&](auto type) {
    launch<quantize_squares<type.value>>(int64_t{job.tiles()} * ceil_div(job.cols, kTile),
                                         kQuantizeThreads, 0, stream, job);
  });
  return true;
}

}  // namespace sgmm
