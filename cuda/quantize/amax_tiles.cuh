// The two steps of FP8 quantization with a scale for each row, column or group, on one tile in
// registers. `measure` adds the tile's magnitudes to the amax values in global memory, and `write`
// quantizes it once those are complete.
#pragma once

#include "quantize/encode.cuh"
#include "quantize/items.cuh"
#include "quantize/patches.cuh"

namespace sgmm {

template <DType kType>
using Patch = Vec8<kType>[kPatchEdge];

// An object of this class lies in shared memory. The whole CTA must call each method, and must pass
// a barrier between two calls.
class AmaxTile {
 public:
  template <DType kType>
  __device__ void measure(const Patch<kType>& patch, const Quantization& job, const Item& item) {
    if (job.outputs[kRowwise].data) collect_rows(patch);
    if (job.outputs[kColumnwise].data) collect_columns(patch);
    __syncthreads();
    const Output& output = job.outputs[own_axis()];
    if (!output.data) return;
    float amax = own_axis() == kRowwise ? of_lines_[kRowwise][own_line()] : 0.f;
    if (own_axis() == kColumnwise) {
#pragma unroll
      for (const auto& of_warp : column_maxima_) amax = max_nan(amax, fabsf(of_warp[own_line()]));
    }
    const Destination destination = destination_of(job, item, own_axis());
    if (!output.group_scale_per_row) {
      amax = amax_in_warp(amax);
      if (lane_index() == 0) atomic_max(output.amax + item.group, amax);
    } else if (own_line() < destination.rows) {
      atomic_max(output.amax + destination.group_scale_row + own_line(), amax);
    }
  }

  // The first tile of each group, even of an empty one, must be written: it stores the scales.
  template <DType kType>
  __device__ void write(const Patch<kType>& patch, const Quantization& job, const Item& item,
                        bool starts_group) {
    find_inverses(job, item, own_axis() == kRowwise ? item.window.col == 0 : starts_group);
    __syncthreads();
    PatchCodes codes;
    if (const Output& output = job.outputs[kRowwise]; output.data) {
      encode<kRowwise>(patch, output.element, codes);
      store(codes, output, destination_of(job, item, kRowwise));
    }
    if (const Output& output = job.outputs[kColumnwise]; output.data) {
      encode<kColumnwise>(patch, output.element, codes);
      transposer_.transpose(codes);
      store(codes, output, destination_of(job, item, kColumnwise));
    }
  }

 private:
  // A line is a row or a column of the tile. Each thread looks after the scale of one line.
  static_assert(kQuantizeThreads == 2 * kTile);
  __device__ static Axis own_axis() { return Axis(threadIdx.x / kTile); }
  __device__ static int own_line() { return threadIdx.x % kTile; }

  template <DType kType>
  __device__ void collect_rows(const Patch<kType>& patch) {
#pragma unroll
    for (int i = 0; i < kPatchEdge; i += 2) {
      const auto pair = Vec2<kType>::round({patch[i].amax(), patch[i + 1].amax()});
      const float2 largest = largest_in_lanes<kTile / kPatchEdge>(pair).values();
      if (fill_col() > 0) continue;
      of_lines_[kRowwise][patch_row() + i] = fabsf(largest.x);
      of_lines_[kRowwise][patch_row() + i + 1] = fabsf(largest.y);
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

  __device__ void find_inverses(const Quantization& job, const Item& item, bool stores_scales) {
    const Output& output = job.outputs[own_axis()];
    if (!output.data) return;
    const Destination destination = destination_of(job, item, own_axis());
    const bool per_row = output.group_scale_per_row;
    const bool exists = !per_row || own_line() < destination.rows;
    const int64_t index = per_row ? destination.group_scale_row + own_line() : item.group;
    // Other CTAs of the same launch may have written the amax, so the load bypasses L1.
    const Scale scale = amax_scale(exists ? __ldcg(output.amax + index) : 0.f, output.element);
    of_lines_[own_axis()][own_line()] = scale.inverse;
    if (stores_scales && exists && (per_row || own_line() == 0))
      output.group_scale[index] = __uint_as_float(scale.bits);
  }

  template <Axis kAxis, DType kType>
  __device__ void encode(const Patch<kType>& patch, DType element, PatchCodes& codes) const {
    float inverses[kPatchEdge];
    const float* own = of_lines_[kAxis] + (kAxis == kRowwise ? patch_row() : fill_col());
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

  alignas(16) float of_lines_[2][kTile];  // amax values in `measure`, inverse scales in `write`
  alignas(16) float column_maxima_[kQuantizeThreads / 32][kTile];  // of each warp, with any sign
  CodeTransposer transposer_;
};

}  // namespace sgmm
