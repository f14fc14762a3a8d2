// Writes a tile's share of a quantized result, or of the largest magnitudes that one needs first.
#pragma once

#include <type_traits>

#include "quantize/fusions.cuh"
#include "quantize/pieces.cuh"

namespace sgmm {

// Where a tile goes in one output, whose rows run along the quantized axis.
struct Placement {
  int group;
  int64_t row, square_row, group_scale_row;  // of the data, of square scales and of group scales
  int rows;
  int position, length;  // along the rows
};

// Non-negative floats, and NaN above them, order as their bits do.
__device__ inline void raise_to(float* amax, float value) {
  atomicMax(reinterpret_cast<unsigned*>(amax), __float_as_uint(value));
}

// The tile's amax, for the whole CTA. `warp_maxima` is free again after the CTA's next barrier.
template <DType kType>
__device__ float tile_amax(const SharedTile<kType>& tile, unsigned* warp_maxima) {
  float amax = 0.f;
  tile.for_each_piece(kRowwise, [&](int, int, const Piece& values) {
    amax = larger(amax, block_amax(values, kPiece));
  });
  return amax_in_cta(amax, warp_maxima);
}

template <DType kType>
__device__ void measure_rows(const SharedTile<kType>& tile, Axis axis, const Output& output,
                             const Placement& place) {
  tile.for_each_piece(axis, [&](int row, int piece, const Piece& values) {
    const float amax = block_amax(values, kTile);
    if (piece == 0 && row < place.rows)
      raise_to(output.group_scale + place.group_scale_row + row, amax);
  });
}

__device__ inline Scale group_scale_of(const Output& output, float amax) {
  return output.rule == Rule::kTwoLevel ? two_level_group_scale(amax)
                                        : amax_scale(amax, output.element);
}

// A scaler gives a piece its scale. One with a `kBlock` has that scale stored, as a `Stored`.
template <DType kElement, DType kScale, int kBlock_>
struct PowerOfTwoBlocks {
  static constexpr int kBlock = kBlock_;
  using Stored = std::conditional_t<kScale == DType::kF32, uint32_t, uint8_t>;

  __device__ Scale operator()(const Piece& values, int) const {
    return power_of_two_scale(block_amax(values, kBlock), kElement, kScale);
  }
};

struct TwoLevelBlocks {
  static constexpr int kBlock = 16;
  using Stored = uint8_t;
  Scale group_scale;

  __device__ Scale operator()(const Piece& values, int) const {
    return two_level_scale(block_amax(values, kBlock), group_scale);
  }
};

template <DType kElement>
struct WholeRows {
  static constexpr int kBlock = 0;
  const float* maxima;
  int rows;

  __device__ Scale operator()(const Piece&, int row) const {
    return amax_scale(maxima[min(row, rows - 1)], kElement);
  }
};

struct WholeTile {
  static constexpr int kBlock = 0;
  Scale scale;

  __device__ Scale operator()(const Piece&, int) const { return scale; }
};

template <DType kElement, DType kType, class Scaler>
__device__ void write_scaled(const SharedTile<kType>& tile, Axis axis, const Output& output,
                             const Placement& place, Scaler scaler) {
  using Codes = std::conditional_t<bits_of(kElement) == 4, uint2, uint4>;
  const unsigned offset = threadIdx.x % kPiecesPerRow * kPiece, position = place.position + offset;
  const int rows = offset < place.length ? place.rows : 0;
  const unsigned pitch = unsigned(output.pitch) / kPiece;
  Codes* codes = static_cast<Codes*>(output.data) + place.row * pitch + position / kPiece;
  tile.for_each_piece(axis, [&](int row, int, const Piece& values) {
    const Scale scale = scaler(values, row);
    if (row >= rows) return;
    const uint4 words = encode_as<kElement>(values, scale.inverse);
    codes[uint64_t{pitch} * row] = reinterpret_cast<const Codes&>(words);
    if constexpr (Scaler::kBlock > 0) {
      auto* scales = static_cast<typename Scaler::Stored*>(output.scales) +
                     place.row * output.scale_pitch + position / Scaler::kBlock;
      if (offset % Scaler::kBlock == 0) scales[int64_t{row} * output.scale_pitch] = scale.bits;
    }
  });
}

template <DType kElement, DType kType>
__device__ void write_fp8(const SharedTile<kType>& tile, Axis axis, const Output& output,
                          const Placement& place, float square_amax) {
  const auto write = [&](auto scaler) {
    write_scaled<kElement>(tile, axis, output, place, scaler);
  };
  if (output.scales && !output.square) {
    if (output.block == 32) return write(PowerOfTwoBlocks<kElement, DType::kE8M0, 32>{});
    return write(PowerOfTwoBlocks<kElement, DType::kF32, 128>{});
  }
  if (output.group_scale_per_row) {
    return write(WholeRows<kElement>{output.group_scale + place.group_scale_row, place.rows});
  }
  const Scale scale = output.square ? power_of_two_scale(square_amax, kElement, DType::kF32)
                                    : amax_scale(output.group_scale[place.group], kElement);
  if (output.square && threadIdx.x == 0) {
    const int64_t index = place.square_row * output.scale_pitch + place.position / kTile;
    static_cast<uint32_t*>(output.scales)[index] = scale.bits;
  }
  write(WholeTile{scale});
}

template <DType kElement, DType kType>
__device__ void write_fp4(const SharedTile<kType>& tile, Axis axis, const Output& output,
                          const Placement& place) {
  if (output.rule == Rule::kTwoLevel) {
    const Scale group_scale = two_level_group_scale(output.group_scale[place.group]);
    return write_scaled<kElement>(tile, axis, output, place, TwoLevelBlocks{group_scale});
  }
  write_scaled<kElement>(tile, axis, output, place, PowerOfTwoBlocks<kElement, DType::kE8M0, 32>{});
}

// `square_amax` is the tile's largest magnitude, where the output has square blocks.
template <DType kType>
__device__ void write_rows(const SharedTile<kType>& tile, Axis axis, const Output& output,
                           const Placement& place, float square_amax) {
  with_format<DType::kE4M3, DType::kE5M2, DType::kE2M1>(output.element, [&](auto element) {
    if constexpr (is_fp8(element.value)) {
      write_fp8<element.value>(tile, axis, output, place, square_amax);
    } else {
      write_fp4<element.value>(tile, axis, output, place);
    }
  });
}

// Dead rows look like rows of zeros: zero elements and the smallest scale.
__device__ inline void zero_padding_rows(const Bounds& bounds, const Output& output,
                                         Worker worker) {
  if (!output.data) return;
  fill_dead_rows(bounds, output.data, bytes_of(output.element, output.pitch), 0, worker);
  if (!output.scales) return;
  fill_dead_rows(bounds, output.scales, bytes_of(output.scale_dtype, output.scale_pitch),
                 output.scale_dtype == DType::kF32 ? __float_as_uint(FLT_MIN) : 0, worker);
}

}  // namespace sgmm
