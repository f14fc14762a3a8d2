// The quantizer for weights with 128 x 128 blocks. The rowwise and the columnwise result share each
// block's scale, and so its FP8 codes. A CTA quantizes one block once, in registers, and transposes
// the bytes for the columnwise result. Each thread holds 8 x 8 elements.
#include "common/launch.h"
#include "quantize/encode.cuh"
#include "quantize/fusions.cuh"
#include "quantize/patches.cuh"

namespace sgmm {
namespace {

constexpr int kWarps = kQuantizeThreads / 32;

// Stores this thread's 8 x 8 codes, and the block's scale, in one matrix of the batch. `size` is
// the matrix's and `corner` the block's first element, both as (column, row).
__device__ void store(const PatchCodes& codes, const Output& output, int64_t matrix, int2 size,
                      int2 corner, Scale scale) {
  const int row = corner.y + patch_row(), col = corner.x + fill_col();
  auto* first = static_cast<uint8_t*>(output.data) + (matrix * size.y + row) * output.pitch + col;
#pragma unroll
  for (int i = 0; i < kPatchEdge; ++i) {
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
  __shared__ CodeTransposer transposer;
  __shared__ unsigned warp_maxima[kWarps];
  const unsigned strips = ceil_div(job.cols, kTile), tile = blockIdx.x / strips;
  const int64_t matrix = tile / job.tiles_per_matrix();
  const int top = tile % job.tiles_per_matrix() * kTile, left = blockIdx.x % strips * kTile;
  const int rows = job.bounds.rows, row = top + patch_row(), col = left + fill_col();
  Vec8<kType> values[kPatchEdge];
  load_values<false>(
      values, job.source, [&](int i) { return row + i < rows && col < job.cols; },
      [&](int i) { return (matrix * rows + row + i) * job.source.x_pitch + col; });
  float amax = 0.f;
#pragma unroll
  for (int i = 0; i < kPatchEdge; ++i) amax = max_nan(amax, values[i].amax());
  amax = amax_in_cta(amax, warp_maxima);
  const Scale scale = power_of_two_scale(amax, DType::kE4M3, DType::kF32);

  PatchCodes codes;
#pragma unroll
  for (int i = 0; i < kPatchEdge; ++i) codes[i] = encode_vec8(values[i], scale.inverse);
  const Output &rowwise = job.outputs[kRowwise], &columnwise = job.outputs[kColumnwise];
  if (rowwise.data) store(codes, rowwise, matrix, {job.cols, rows}, {left, top}, scale);
  if (!columnwise.data) return;
  transposer.transpose(codes);
  store(codes, columnwise, matrix, {rows, job.cols}, {top, left}, scale);
}

}  // namespace

bool launch_weights(const Quantization& job, cudaStream_t stream) {
  const bool only_casts = job.source.activation.family == Activation::Family::kNone &&
                          !job.bounds.spans && !job.plain && !job.dbias;
  for (const Output& output : job.outputs) {
    if (!only_casts || (output.data && !(output.square && output.element == DType::kE4M3)))
      return false;
  }
  with_plain_format(job.source.dtype, [&](auto type) {
    launch<quantize_squares<type.value>>(job.items(), kQuantizeThreads, 0, stream, job);
  });
  return true;
}

}  // namespace sgmm
