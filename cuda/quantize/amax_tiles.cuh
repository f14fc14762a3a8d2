// The two steps of FP8 quantization with a scale for each row, column or group, on one tile in
// registers. First the tile's magnitudes are added to the amax values in global memory. Once those
// are complete, the tile is quantized.
#pragma once

#include "quantize/encode.cuh"
#include "quantize/items.cuh"
#include "quantize/patches.cuh"

namespace sgmm {

template <DType kType>
using Patch = Vec8<kType>[kPatchEdge];

// An object of this class lies in shared memory. The whole CTA must call each method.
class AmaxTile {
 public:
  // Finds the tile's magnitudes. `publish` follows after a barrier.
  template <DType kType>
  __device__ void measure(const Patch<kType>& patch, const Quantization& job) {
    const Output &rowwise = job.outputs[kRowwise], &columnwise = job.outputs[kColumnwise];
    if (rowwise.group_scale_per_row) collect_rows(patch);
    if (columnwise.group_scale_per_row) collect_columns(patch);
    if (has_one_scale(rowwise) || has_one_scale(columnwise)) collect_whole(patch);
  }

  // Adds the magnitudes to the amax values in global memory.
  __device__ void publish(const Quantization& job, const Item& item) const {
    const Line line = own_line_in(job, item);
    if (!line.exists) return;
    float amax = 0.f;
    if (!job.outputs[own_axis()].group_scale_per_row) {
      if (own_line() > 0) return;
      for (const float of_warp : warp_maxima_) amax = max_nan(amax, of_warp);
    } else if (own_axis() == kRowwise) {
      amax = row_maxima_[own_line()];
    } else {
#pragma unroll
      for (const auto& of_warp : column_maxima_) amax = max_nan(amax, fabsf(of_warp[own_line()]));
    }
    atomic_max(job.outputs[own_axis()].amax + line.scale_index, amax);
  }

  // Reads the complete amax of this thread's line. Other CTAs of the same launch may have written
  // it, so the load bypasses L1.
  __device__ static float load_amax(const Quantization& job, const Item& item) {
    const Line line = own_line_in(job, item);
    return line.exists ? __ldcg(job.outputs[own_axis()].amax + line.scale_index) : 0.f;
  }

  // Turns the result of `load_amax` into a scale. `write` follows after a barrier. The first tile
  // of each group stores the scales, so even an empty group must have one.
  __device__ void set_scales(float amax, const Quantization& job, const Item& item,
                             bool starts_group) {
    const Output& output = job.outputs[own_axis()];
    if (!output.data) return;
    const Scale scale = amax_scale(amax, output.element);
    inverses_[own_axis()][own_line()] = scale.inverse;
    if (own_axis() == kRowwise ? item.window.col > 0 : !starts_group) return;
    const Line line = own_line_in(job, item);
    if (line.exists && (output.group_scale_per_row || own_line() == 0))
      output.group_scale[line.scale_index] = __uint_as_float(scale.bits);
  }

  // The CTA must pass a barrier before it calls `set_scales` or `write` again.
  template <DType kType>
  __device__ void write(const Patch<kType>& patch, const Quantization& job, const Item& item) {
    const Output &rowwise = job.outputs[kRowwise], &columnwise = job.outputs[kColumnwise];
    PatchCodes codes;
    if (rowwise.data) {
      encode<kRowwise>(patch, rowwise.element, codes);
      store(codes, rowwise, destination_of(job, item, kRowwise));
    }
    if (!columnwise.data) return;
    const bool shares_codes = has_one_scale(rowwise) && has_one_scale(columnwise) &&
                              rowwise.element == columnwise.element;
    if (!shares_codes) encode<kColumnwise>(patch, columnwise.element, codes);
    transposer_.transpose(codes);
    store(codes, columnwise, destination_of(job, item, kColumnwise));
  }

 private:
  // A line is a row or a column of the tile. Each thread looks after the scale of one line.
  static_assert(kQuantizeThreads == 2 * kTile);
  __device__ static Axis own_axis() { return Axis(threadIdx.x / kTile); }
  __device__ static int own_line() { return threadIdx.x % kTile; }

  struct Line {
    bool exists;
    int64_t scale_index;
  };

  __device__ static Line own_line_in(const Quantization& job, const Item& item) {
    const Output& output = job.outputs[own_axis()];
    if (!output.group_scale_per_row) return {output.data != nullptr, item.group};
    const Destination destination = destination_of(job, item, own_axis());
    return {own_line() < destination.rows, destination.group_scale_row + own_line()};
  }

  __device__ static bool has_one_scale(const Output& output) {
    return output.data && !output.group_scale_per_row;
  }

  template <DType kType>
  __device__ void collect_whole(const Patch<kType>& patch) {
    Vec2<kType> largest = patch[0].pair_at(0);
#pragma unroll
    for (int i = 1; i < 4 * kPatchEdge; ++i)
      largest = largest.larger_magnitudes(patch[i / 4].pair_at(i % 4));
    const float amax = amax_in_warp(largest.amax());
    if (lane_index() == 0) warp_maxima_[threadIdx.x / 32] = amax;
  }

  template <DType kType>
  __device__ void collect_rows(const Patch<kType>& patch) {
#pragma unroll
    for (int i = 0; i < kPatchEdge; i += 2) {
      const auto pair = Vec2<kType>::round({patch[i].amax(), patch[i + 1].amax()});
      const float2 largest = largest_in_lanes<kTile / kPatchEdge>(pair).values();
      if (fill_col() > 0) continue;
      row_maxima_[patch_row() + i] = fabsf(largest.x);
      row_maxima_[patch_row() + i + 1] = fabsf(largest.y);
    }
  }

  template <DType kType>
  __device__ void collect_columns(const Patch<kType>& patch) {
    float2 largest[kPatchEdge / 2];
#pragma unroll
    for (int j = 0; j < kPatchEdge / 2; ++j) {
      Vec2<kType> pair = patch[0].pair_at(j);
#pragma unroll
      for (int i = 1; i < kPatchEdge; ++i) pair = pair.larger_magnitudes(patch[i].pair_at(j));
      largest[j] = pair.larger_magnitudes(pair.shuffle_xor(16)).values();
    }
    // Both halves of a warp now have the same eight maxima, and each stores four of them.
    const bool second = lane_index() >= 16;
    const float2 low = second ? largest[2] : largest[0], high = second ? largest[3] : largest[1];
    reinterpret_cast<float4&>(column_maxima_[threadIdx.x / 32][fill_col() + 4 * second]) = {
        low.x, low.y, high.x, high.y};
  }

  template <Axis kAxis, DType kType>
  __device__ void encode(const Patch<kType>& patch, DType element, PatchCodes& codes) const {
    float inverses[kPatchEdge];
    const float* own = inverses_[kAxis] + (kAxis == kRowwise ? patch_row() : fill_col());
    memcpy(inverses, __builtin_assume_aligned(own, 16), sizeof(inverses));
    with_fp8_format(element, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kPatchEdge; ++i) {
        const auto scaled = [&](int j) {
          return __fmul_rn(patch[i][j], inverses[kAxis == kRowwise ? i : j]);
        };
        const auto pair = [&](int j) {
          return downcast_pair<type.value>(scaled(j), scaled(j + 1));
        };
        codes[i] = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
      }
    });
  }

  // A row is padded with zeros to a whole number of fragments.
  __device__ static void store(const PatchCodes& codes, const Output& output,
                               const Destination& destination) {
    if (fill_col() / kFragmentSize * kFragmentSize >= destination.length) return;
    auto* first = static_cast<uint8_t*>(output.data) +
                  (destination.row + patch_row()) * output.pitch + destination.position +
                  fill_col();
#pragma unroll
    for (int i = 0; i < kPatchEdge; ++i) {
      // A streaming store, which leaves L2 to the input that is about to be read again.
      if (patch_row() + i < destination.rows)
        __stcs(reinterpret_cast<uint2*>(first + int64_t{i} * output.pitch), codes[i]);
    }
  }

  alignas(16) float inverses_[2][kTile];
  float row_maxima_[kTile], warp_maxima_[kQuantizeThreads / 32];
  alignas(16) float column_maxima_[kQuantizeThreads / 32][kTile];  // of each warp, with any sign
  CodeTransposer transposer_;
};

}  // namespace sgmm
