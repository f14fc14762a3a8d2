// The quantizer for weights with 128 x 128 blocks. The rowwise and the columnwise result share each
// block's scale, and so its FP8 codes. A CTA quantizes one block once, in registers, and transposes
// the bytes for the columnwise result. Each thread holds 8 x 8 elements.
#include "common/launch.h"
#include "quantize/encode.cuh"

namespace sgmm {
namespace {

constexpr int kThreadEdge = 8, kAcross = kTile / kThreadEdge, kWarps = kQuantizeThreads / 32;

// Transposes 4 x 4 bytes.
__device__ void transpose(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  a = __byte_perm(ab_low, cd_low, 0x5410), b = __byte_perm(ab_low, cd_low, 0x7632);
  c = __byte_perm(ab_high, cd_high, 0x5410), d = __byte_perm(ab_high, cd_high, 0x7632);
}

// Stores this thread's 8 x 8 codes, and the block's scale, in one matrix of the batch. `size` is
// the matrix's and `corner` the block's first element, both as (column, row).
__device__ void store(const uint2 (&codes)[kThreadEdge], const Output& output, int64_t matrix,
                      int2 size, int2 corner, Scale scale) {
  const int row = corner.y + fill_row() * kThreadEdge, col = corner.x + fill_col();
  auto* first = static_cast<uint8_t*>(output.data) + (matrix * size.y + row) * output.pitch + col;
#pragma unroll
  for (int i = 0; i < kThreadEdge; ++i) {
    if (row + i >= size.y || col / kFragmentSize * kFragmentSize >= size.x) break;
    *reinterpret_cast<uint2*>(first + int64_t{i} * output.pitch) = codes[i];
  }
  if (threadIdx.x > 0) return;
  const int64_t square_row = matrix * ceil_div(size.y, kTile) + corner.y / kTile;
  static_cast<uint32_t*>(output.scales)[square_row * output.scale_pitch + corner.x / kTile] =
      scale.bits;
}

template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, kType == DType::kF32 ? 2 : 4)
    quantize_squares(const __grid_constant__ Quantization job) {
  __shared__ uint2 columns[kTile][kAcross];
  __shared__ unsigned warp_maxima[kWarps];
  const unsigned strips = ceil_div(job.cols, kTile), tile = blockIdx.x / strips;
  const int64_t matrix = tile / job.tiles_per_matrix();
  const int top = tile % job.tiles_per_matrix() * kTile, left = blockIdx.x % strips * kTile;
  const int rows = job.bounds.rows, row = top + fill_row() * kThreadEdge, col = left + fill_col();
  Vec8<kType> values[kThreadEdge] = {};
#pragma unroll
  for (int i = 0; i < kThreadEdge; ++i) {
    if (row + i < rows && col < job.cols)
      values[i] =
          Vec8<kType>::load(job.source.x, (matrix * rows + row + i) * job.source.x_pitch + col);
  }
  float amax = 0.f;
#pragma unroll
  for (int i = 0; i < kThreadEdge; ++i) amax = max_nan(amax, values[i].amax());
  amax = amax_in_cta(amax, warp_maxima);
  const Scale scale = power_of_two_scale(amax, DType::kE4M3, DType::kF32);

  uint2 codes[kThreadEdge];
#pragma unroll
  for (int i = 0; i < kThreadEdge; ++i) codes[i] = encode_vec8(values[i], scale.inverse);
  const Output &rowwise = job.outputs[kRowwise], &columnwise = job.outputs[kColumnwise];
  if (rowwise.data) store(codes, rowwise, matrix, {job.cols, rows}, {left, top}, scale);
  if (!columnwise.data) return;

#pragma unroll
  for (int i = 0; i < kThreadEdge; i += 4) {
    transpose(codes[i].x, codes[i + 1].x, codes[i + 2].x, codes[i + 3].x);
    transpose(codes[i].y, codes[i + 1].y, codes[i + 2].y, codes[i + 3].y);
  }
  // The swizzle keeps both the writes and the reads free of bank conflicts.
  const int slot = fill_row() ^ fill_col() / kThreadEdge;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    columns[fill_col() + i][slot] = {codes[i].x, codes[i + 4].x};
    columns[fill_col() + i + 4][slot] = {codes[i].y, codes[i + 4].y};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kThreadEdge; ++i) codes[i] = columns[fill_row() * kThreadEdge + i][slot];
  store(codes, columnwise, matrix, {rows, job.cols}, {top, left}, scale);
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
