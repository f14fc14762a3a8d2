// Columnwise E4M3 quantization of a tile, for the recipes with local scales. It takes fewer
// instructions than the general code of outputs.cuh.
#pragma once

#include "quantize/quantize.h"
#include "quantize/upcast_codes.cuh"

namespace sgmm {

// Element `index` of a pair, times a power of two. In bfloat16 one instruction both scales and
// widens it, where that would take two: the product goes to the upper half of a pair, and x * 0 + 0
// to the lower half. An infinity thus becomes NaN, which its block's scale is anyway.
template <DType kType>
__device__ float times_power_of_two(Vec2<kType> pair, int index, float factor) {
  if constexpr (kType == DType::kBF16) {
    const auto as_pair = as_half2<kType>;
    const uint32_t bits = __float_as_uint(factor);
    // Adding -0 keeps a zero's sign. Written as a constant, it would be built anew for each
    // element.
    const uint32_t minus_zero = ~bits & 0x80000000u;
    const auto x =
        index ? __high2bfloat162(as_pair(pair.bits)) : __low2bfloat162(as_pair(pair.bits));
    return __uint_as_float(as_word(__hfma2(x, as_pair(bits), as_pair(minus_zero))));
  } else {
    return __fmul_rn(pair[index], factor);
  }
}

// The scale of one block of a `LocalOutput`.
template <int kBlock>
struct LocalScale {
  using Stored = std::conditional_t<kBlock == kTile, uint32_t, uint8_t>;
  Scale scale;

  __device__ explicit LocalScale(float amax)
      : scale(power_of_two_scale(amax, DType::kE4M3, kScaleOfBlock<kBlock>)) {}

  __device__ void store(const LocalOutput& output, int64_t index) const {
    static_cast<Stored*>(output.scales)[index] = scale.bits;
  }
};

// Calls `use` with the output's block as a compile-time constant.
template <class Use>
__device__ void with_block(const LocalOutput& output, Use use) {
  if (output.block == kTile) return use(std::integral_constant<int, kTile>());
  use(std::integral_constant<int, 32>());
}

// Quantizes the tile columnwise, and stores it as tile `index` of `output`. It must be called with
// each `thread` below `kQuantizeThreads`. Each takes 16 rows of 4 columns, and eight neighbouring
// lanes cover the 128 rows.
template <DType kType>
__device__ void write_columns(const SharedTile<kType>& tile, const LocalOutput& output, int index,
                              const Window& window, unsigned thread = threadIdx.x) {
  const unsigned fragment = thread % kFragmentsPerRow, col = thread / kFragmentsPerRow * 4;
  const uint64_t first_column = int64_t{index} * output.pitch + window.col + col;
  Vec2<kType> pairs[2][kFragmentSize], largest[2];
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i)
    tile.get_four(fragment * kFragmentSize + i, col, pairs[0][i], pairs[1][i]);
  with_block(output, [&](auto block) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      largest[j] = pairs[j][0];
#pragma unroll
      for (int i = 1; i < kFragmentSize; ++i)
        largest[j] = largest[j].larger_magnitudes(pairs[j][i]);
      largest[j] = largest_in_lanes<block.value / kFragmentSize>(largest[j]);
    }
    // A warp has 16 columns, so its lanes return together.
    if (col >= window.cols) return;
    uint32_t scales[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const LocalScale<block.value> local(fabsf(largest[j / 2][j % 2]));
      const auto four = [&](int first) {
        return encode_four([&](int i) {
          return times_power_of_two(pairs[j / 2][first + i], j % 2, local.scale.inverse);
        });
      };
      const uint64_t at = (first_column + j) * kFragmentsPerRow + fragment;
      const uint4 codes{four(0), four(4), four(8), four(12)};
      if (block.value < kTile && output.is_upcast()) {
        store_upcast_fragments<block.value>(codes, local.scale.bits, output.data,
                                            at / 2 * block.value, block.value);
        continue;
      }
      // A streaming store, which leaves L2 to the rows that are still being read.
      __stcs(reinterpret_cast<uint4*>(output.data) + at, codes);
      if (block.value < kTile && fragment % 2 == 0) local.store(output, at / 2);
      scales[j] = local.scale.bits;
    }
    // The four scales go in one store, since L2 is limited by requests as much as by bytes.
    if (block.value == kTile && fragment == 0) {
      static_cast<uint4*>(output.scales)[first_column / 4] = {scales[0], scales[1], scales[2],
                                                              scales[3]};
    }
  });
}

}  // namespace sgmm
