// The quantizer for weights in E4M3, with blocks of 128 x 128 or MXFP8's blocks of 32. A CTA holds
// a tile in registers, 8 x 8 elements in each thread. For the columnwise result it transposes the
// codes, which are half as many bytes as the values.
#include <algorithm>

#include "common/launch.h"
#include "quantize/encode.cuh"
#include "quantize/fusions.cuh"
#include "quantize/patches.cuh"

namespace sgmm {
namespace {

constexpr int kWarps = kQuantizeThreads / 32, kMxBlock = 32;

// Where a CTA's tile lies in the batch. `size` is its matrix's and `corner` the tile's first
// element, both as (column, row).
struct Place {
  int64_t matrix;
  int2 size, corner;

  __device__ static Place of_cta(const Quantization& job) {
    const unsigned strips = ceil_div(job.cols, kTile), tile = blockIdx.x / strips;
    return {tile / job.tiles_per_matrix(),
            {job.cols, job.bounds.rows},
            {int(blockIdx.x % strips * kTile), int(tile % job.tiles_per_matrix() * kTile)}};
  }

  __device__ Place transposed() const { return {matrix, {size.y, size.x}, {corner.y, corner.x}}; }
};

template <DType kType>
__device__ void load_patch(Vec8<kType> (&values)[kPatchEdge], const Source& source,
                           const Place& place) {
  const int row = place.corner.y + patch_row(), col = place.corner.x + fill_col();
  load_values<false>(
      values, source, [&](int i) { return row + i < place.size.y && col < place.size.x; },
      [&](int i) { return (place.matrix * place.size.y + row + i) * source.x_pitch + col; });
}

__device__ void store_patch(const PatchCodes& codes, const Output& output, const Place& place) {
  const auto [matrix, size, corner] = place;
  const int row = corner.y + patch_row(), col = corner.x + fill_col();
  auto* first = static_cast<uint8_t*>(output.data) + (matrix * size.y + row) * output.pitch + col;
#pragma unroll
  for (int i = 0; i < kPatchEdge; ++i) {
    if (row + i >= size.y || col / kFragmentSize * kFragmentSize >= size.x) break;
    *reinterpret_cast<uint2*>(first + int64_t{i} * output.pitch) = codes[i];
  }
}

// The rowwise and the columnwise result share a square's scale, and so its codes.
template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, kType == DType::kF32 ? 2 : 4)
    quantize_squares(const __grid_constant__ Quantization job) {
  __shared__ CodeTransposer transposer;
  __shared__ unsigned warp_maxima[kWarps];
  const Place place = Place::of_cta(job);
  Vec8<kType> values[kPatchEdge];
  load_patch(values, job.source, place);
  float amax = 0.f;
#pragma unroll
  for (int i = 0; i < kPatchEdge; ++i) amax = max_nan(amax, values[i].amax());
  amax = amax_in_cta(amax, warp_maxima);
  const Scale scale = power_of_two_scale(amax, DType::kE4M3, DType::kF32);

  PatchCodes codes;
#pragma unroll
  for (int i = 0; i < kPatchEdge; ++i) codes[i] = encode_vec8(values[i], scale.inverse);
  const auto store = [&](const Output& output, const Place& at) {
    store_patch(codes, output, at);
    if (threadIdx.x > 0) return;
    const int64_t row = at.matrix * ceil_div(at.size.y, kTile) + at.corner.y / kTile;
    static_cast<uint32_t*>(output.scales)[row * output.scale_pitch + at.corner.x / kTile] =
        scale.bits;
  };
  const Output &rowwise = job.outputs[kRowwise], &columnwise = job.outputs[kColumnwise];
  if (rowwise.data) store(rowwise, place);
  if (!columnwise.data) return;
  transposer.transpose(codes);
  store(columnwise, place.transposed());
}

__device__ Scale mx_scale(float amax) {
  return power_of_two_scale(fabsf(amax), DType::kE4M3, DType::kE8M0);
}

// Stores the scale of the block that starts at this `row` and `col` of the tile.
__device__ void store_mx_scale(Scale scale, const Output& output, const Place& place, int row,
                               int col) {
  row += place.corner.y, col += place.corner.x;
  if (row >= place.size.y || col >= place.size.x) return;
  const int64_t first = (place.matrix * place.size.y + row) * output.scale_pitch;
  static_cast<uint8_t*>(output.scales)[first + col / kMxBlock] = scale.bits;
}

// Four neighbouring lanes share a rowwise block, and two neighbouring warps a columnwise one.
template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, kType == DType::kF32 ? 2 : 4)
    quantize_mxfp8_weights(const __grid_constant__ Quantization job) {
  __shared__ CodeTransposer transposer;
  __shared__ alignas(16) Vec2<kType> column_maxima[kWarps][kTile / 2];
  const Place place = Place::of_cta(job);
  const Output &rowwise = job.outputs[kRowwise], &columnwise = job.outputs[kColumnwise];
  Vec8<kType> values[kPatchEdge];
  load_patch(values, job.source, place);
#pragma unroll
  for (int j = 0; j < kPatchEdge / 2; ++j) {
    Vec2<kType> largest = values[0].pair_at(j);
#pragma unroll
    for (int i = 1; i < kPatchEdge; ++i) largest = largest.larger_magnitudes(values[i].pair_at(j));
    largest = largest.larger_magnitudes(largest.shuffle_xor(16));
    if (lane_index() < 16) column_maxima[threadIdx.x / 32][fill_col() / 2 + j] = largest;
  }

  PatchCodes codes;
#pragma unroll
  for (int i = 0; i < kPatchEdge; i += 2) {
    const auto largest = largest_in_lanes<kMxBlock / kPatchEdge>(
        Vec2<kType>::round({values[i].amax(), values[i + 1].amax()}));
    const Scale scales[] = {mx_scale(largest[0]), mx_scale(largest[1])};
    codes[i] = encode_vec8(values[i], scales[0].inverse);
    codes[i + 1] = encode_vec8(values[i + 1], scales[1].inverse);
    if (const int own = lane_index() % 4; own < 2) {
      store_mx_scale(own ? scales[1] : scales[0], rowwise, place, patch_row() + i + own,
                     fill_col() / kMxBlock * kMxBlock);
    }
  }
  store_patch(codes, rowwise, place);

  __syncthreads();
  const auto largest_of = [&](int block, int pair) {
    return column_maxima[2 * block][pair].larger_magnitudes(column_maxima[2 * block + 1][pair]);
  };
  uint16_t pairs[kPatchEdge][kPatchEdge / 2];
#pragma unroll
  for (int j = 0; j < kPatchEdge / 2; ++j) {
    const Vec2<kType> largest = largest_of(patch_row() / kMxBlock, fill_col() / 2 + j);
    const float2 inverse{mx_scale(largest[0]).inverse, mx_scale(largest[1]).inverse};
#pragma unroll
    for (int i = 0; i < kPatchEdge; ++i) {
      const float2 pair = values[i].pair_at(j).values();
      pairs[i][j] =
          downcast_pair<DType::kE4M3>(__fmul_rn(pair.x, inverse.x), __fmul_rn(pair.y, inverse.y));
    }
  }
  memcpy(codes, pairs, sizeof(codes));
  transposer.transpose(codes);
  store_patch(codes, columnwise, place.transposed());
  const int block = threadIdx.x % 4, pair = threadIdx.x / 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    store_mx_scale(mx_scale(largest_of(block, pair)[i]), columnwise, place.transposed(),
                   2 * pair + i, block * kMxBlock);
  }
}

bool is_blockwise(const Output& output) {
  return !output.data || (output.square && output.element == DType::kE4M3);
}

bool is_mxfp8(const Output& output) {
  return output.data && output.scales && output.element == DType::kE4M3 && output.block == kMxBlock;
}

}  // namespace

bool launch_weights(const Quantization& job, cudaStream_t stream) {
  const bool only_casts =
      !job.source.is_activated() && !job.bounds.spans && !job.plain && !job.dbias && !job.swizzled;
  const bool squares = std::ranges::all_of(job.outputs, is_blockwise);
  if (!only_casts || !(squares || std::ranges::all_of(job.outputs, is_mxfp8))) return false;
  with_plain_format(job.source.dtype, [&](auto type) {
    squares
        ? launch<quantize_squares<type.value>>(job.items(), kQuantizeThreads, 0, stream, job)
        : launch<quantize_mxfp8_weights<type.value>>(job.items(), kQuantizeThreads, 0, stream, job);
  });
  return true;
}

}  // namespace sgmm
