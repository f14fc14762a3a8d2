// Writing a tile in any recipe's format, and measuring the amax values that group scales need
// first.
#pragma once

#include <type_traits>

#include "quantize/fusions.cuh"
#include "quantize/items.cuh"
#include "quantize/upcast_codes.cuh"

namespace sgmm {

// The amax of the whole tile. Every thread of the CTA must call it.
template <DType kType>
__device__ float tile_amax(const SharedTile<kType>& tile, unsigned* warp_maxima) {
  float amax = 0.f;
  tile.for_each_fragment(kRowwise, [&](int, int, const Fragment& values) {
    amax = max_nan(amax, block_amax(values, kFragmentSize));
  });
  return amax_in_cta(amax, warp_maxima);
}

template <DType kType>
__device__ void measure_rows(const SharedTile<kType>& tile, Axis axis, const Output& output,
                             const Destination& destination) {
  tile.for_each_fragment(axis, [&](int row, int fragment, const Fragment& values) {
    const float amax = block_amax(values, kTile);
    if (fragment == 0 && row < destination.rows)
      atomic_max(output.group_scale + destination.group_scale_row + row, amax);
  });
}

__device__ inline Scale group_scale_of(const Output& output, float amax) {
  return output.rule == Rule::kTwoLevel ? two_level_group_scale(amax)
                                        : amax_scale(amax, output.element);
}

// A scaler is a function object that gives a fragment's scale. If its `kBlock` is not 0, a scale of
// type `Stored` is written for each block of that length.
template <DType kElement, DType kScale, int kBlock_>
struct PowerOfTwoBlocks {
  static constexpr int kBlock = kBlock_;
  using Stored = std::conditional_t<kScale == DType::kF32, uint32_t, uint8_t>;

  __device__ Scale operator()(const Fragment& values, int) const {
    return power_of_two_scale(block_amax(values, kBlock), kElement, kScale);
  }
};

struct TwoLevelBlocks {
  static constexpr int kBlock = 16;
  using Stored = uint8_t;
  Scale group_scale;

  __device__ Scale operator()(const Fragment& values, int) const {
    return two_level_scale(block_amax(values, kBlock), group_scale);
  }
};

template <DType kElement>
struct WholeRows {
  static constexpr int kBlock = 0;
  const float* maxima;
  int rows;

  __device__ Scale operator()(const Fragment&, int row) const {
    return amax_scale(maxima[min(row, rows - 1)], kElement);
  }
};

struct WholeTile {
  static constexpr int kBlock = 0;
  Scale scale;

  __device__ Scale operator()(const Fragment&, int) const { return scale; }
};

template <DType kElement, DType kType, class Scaler>
__device__ void write_scaled(const SharedTile<kType>& tile, Axis axis, const Output& output,
                             const Destination& destination, Scaler scaler) {
  using Codes = std::conditional_t<bits_of(kElement) == 4, uint2, uint4>;
  const unsigned offset = threadIdx.x % kFragmentsPerRow * kFragmentSize,
                 position = destination.position + offset;
  const int rows = offset < destination.length ? destination.rows : 0;
  const unsigned pitch = unsigned(output.pitch) / kFragmentSize;
  Codes* codes =
      static_cast<Codes*>(output.data) + destination.row * pitch + position / kFragmentSize;
  tile.for_each_fragment(axis, [&](int row, int, const Fragment& values) {
    const Scale scale = scaler(values, row);
    if (row >= rows) return;
    const uint4 words = encode_as<kElement>(values, scale.inverse);
    codes[uint64_t{pitch} * row] = reinterpret_cast<const Codes&>(words);
    if constexpr (Scaler::kBlock > 0) {
      auto* scales = static_cast<typename Scaler::Stored*>(output.scales) +
                     destination.row * output.scale_pitch + position / Scaler::kBlock;
      if (offset % Scaler::kBlock == 0) scales[int64_t{row} * output.scale_pitch] = scale.bits;
    }
  });
}

template <DType kElement, DType kType>
__device__ void write_fp8(const SharedTile<kType>& tile, Axis axis, const Output& output,
                          const Destination& destination, float square_amax) {
  const auto write = [&](auto scaler) {
    write_scaled<kElement>(tile, axis, output, destination, scaler);
  };
  if (output.scales && !output.square) {
    if (output.block == 32) return write(PowerOfTwoBlocks<kElement, DType::kE8M0, 32>{});
    return write(PowerOfTwoBlocks<kElement, DType::kF32, 128>{});
  }
  if (output.group_scale_per_row) {
    return write(
        WholeRows<kElement>{output.group_scale + destination.group_scale_row, destination.rows});
  }
  const Scale scale = output.square ? power_of_two_scale(square_amax, kElement, DType::kF32)
                                    : amax_scale(output.group_scale[destination.group], kElement);
  if (output.square && threadIdx.x == 0) {
    const int64_t index =
        destination.square_row * output.scale_pitch + destination.position / kTile;
    static_cast<uint32_t*>(output.scales)[index] = scale.bits;
  }
  write(WholeTile{scale});
}

template <DType kElement, DType kType>
__device__ void write_fp4(const SharedTile<kType>& tile, Axis axis, const Output& output,
                          const Destination& destination) {
  if (output.rule == Rule::kTwoLevel) {
    const Scale group_scale = two_level_group_scale(output.group_scale[destination.group]);
    return write_scaled<kElement>(tile, axis, output, destination, TwoLevelBlocks{group_scale});
  }
  write_scaled<kElement>(tile, axis, output, destination,
                         PowerOfTwoBlocks<kElement, DType::kE8M0, 32>{});
}

template <int kBlock, DType kType>
__device__ void write_upcast(const SharedTile<kType>& tile, Axis axis, const Output& output,
                             const Destination& destination) {
  const int offset = threadIdx.x % kFragmentsPerRow / 2 * 2 * kFragmentSize;
  tile.for_each_fragment(axis, [&](int row, int, const Fragment& values) {
    const Scale scale =
        PowerOfTwoBlocks<DType::kE4M3, kScaleOfBlock<kBlock>, kBlock>{}(values, row);
    store_upcast_fragments<kBlock>(
        encode_as<DType::kE4M3>(values, scale.inverse), scale.bits, output.data,
        (destination.row + row) * output.pitch + destination.position + offset,
        row < destination.rows ? destination.length - offset : 0);
  });
}

// `square_amax` is the tile's largest magnitude, where the output has square blocks.
template <DType kType>
__device__ void write_rows(const SharedTile<kType>& tile, Axis axis, const Output& output,
                           const Destination& destination, float square_amax) {
  if (output.element == DType::kBF16) {
    if (axis == kRowwise && output.block == kTile)
      return write_upcast<kTile>(tile, axis, output, destination);
    return write_upcast<32>(tile, axis, output, destination);
  }
  with_format<DType::kE4M3, DType::kE5M2, DType::kE2M1>(output.element, [&](auto element) {
    if constexpr (is_fp8(element.value)) {
      write_fp8<element.value>(tile, axis, output, destination, square_amax);
    } else {
      write_fp4<element.value>(tile, axis, output, destination);
    }
  });
}

// Writes the dead rows as quantized rows of zeros: zero elements, and the smallest scale.
__device__ inline void zero_padding_rows(const Bounds& bounds, const Output& output,
                                         Worker worker) {
  if (!output.data) return;
  fill_dead_rows(bounds, output.data, bytes_of(output.element, output.pitch), 0, worker);
  if (!output.scales) return;
  fill_dead_rows(bounds, output.scales, bytes_of(output.scale_dtype, output.scale_pitch),
                 output.scale_dtype == DType::kF32 ? __float_as_uint(FLT_MIN) : 0, worker);
}

}  // namespace sgmm
