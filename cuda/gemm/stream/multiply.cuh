// One step of a streaming CTA's mainloop.
#pragma once

#include "gemm/sm80/mma.cuh"
#include "gemm/stream/scales.cuh"
#include "gemm/stream/tokens.cuh"

namespace sgmm::stream {

// For each eight tokens: two of them against a lane's row of the first half, and then of the
// second.
using Accumulator = float[kLongestRun / 8][4];

template <class Format>
struct Step {
  const uint8_t* weights;
  const StepScales<Format>& scales;
  TokenFeed<Format>::Lines tokens;

  template <int kEights>
  __device__ void multiply(Accumulator& acc) const {
    if constexpr (Format::kQuantized) {
#pragma unroll
      for (int block = 0; block < Format::kBlocks; ++block) multiply_block<kEights>(acc, block);
    } else {
      constexpr int kSlices = Format::kStageK / kSliceK;
      uint4 pairs[2][kSlices];
      WeightFeed<Format>::read(pairs[0], weights, 0, 0);
      WeightFeed<Format>::read(pairs[1], weights, 1, 0);
#pragma unroll
      for (int i = 0; i < kSlices * kEights; ++i) {
        const int slice = i / kEights, eight = i % kEights;
        multiply_slice(acc[eight], pairs[0][slice], pairs[1][slice], tokens.read(eight, slice));
      }
    }
  }

 private:
  __device__ static void multiply_slice(float (&sums)[4], uint4 upper, uint4 lower, uint4 b) {
    sm80::mma<Format::kMultiplied>(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    sm80::mma<Format::kMultiplied>(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
  }

  template <int kEights>
  __device__ void multiply_block(Accumulator& acc, int block) const {
    constexpr int kSlices = kBlockK / kSliceK;
    uint4 pairs[2][kSlices];
    WeightFeed<Format>::read(pairs[0], weights, 0, block * kSlices);
    WeightFeed<Format>::read(pairs[1], weights, 1, block * kSlices);
    // Two chains of sums wait half as long for each other's results. Runs of every length must add
    // in the same order, or a token's bits would depend on its neighbours.
    float sums[kEights][4] = {}, odd_sums[kEights][4] = {};
    constexpr bool kTwoChains = Format::kScaleK == kBlockK;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      float of_slice[2];
#pragma unroll
      for (int half = 0; half < 2 && Format::kScaleK < kBlockK; ++half) {
        const uint32_t word = __shfl_sync(kWholeWarp, scales.words[half][block], slice, 4);
        of_slice[half] = __uint_as_float(word);
        if constexpr (Format::kScaleK == 16) scale_elements(pairs[half][slice], word);
      }
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const uint4 b = tokens.read(eight, block * kSlices + slice);
        if constexpr (Format::kScaleK != kSliceK) {
          multiply_slice((kTwoChains && slice % 2 ? odd_sums : sums)[eight], pairs[0][slice],
                         pairs[1][slice], b);
        } else {
          float partial[4] = {};
          multiply_slice(partial, pairs[0][slice], pairs[1][slice], b);
          // FP8 sums are so large that a scale alone might overflow them.
          if constexpr (!Format::kPacked) promote(acc[eight], partial, of_slice, eight, block);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            sums[eight][i] = fmaf(partial[i], of_slice[i / 2], sums[eight][i]);
        }
      }
    }
    if constexpr (Format::kScaleK != kSliceK || Format::kPacked) {
      const auto of_block = [&](int half) {
        return Format::kScaleK == kBlockK ? __uint_as_float(scales.words[half][block]) : 1.f;
      };
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
#pragma unroll
        for (int i = 0; i < 4 && kTwoChains; ++i) sums[eight][i] += odd_sums[eight][i];
        promote(acc[eight], sums[eight], {of_block(0), of_block(1)}, eight, block);
      }
    }
  }

  __device__ void promote(float (&acc)[4], const float (&sums)[4], const float (&of_halves)[2],
                          int eight, int block) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      acc[i] = fmaf(sums[i], of_halves[i / 2] * tokens.unit(eight, i % 2, block), acc[i]);
    }
  }

  // Two scales of NVFP4 meet in each slice, so they go into the elements.
  __device__ static void scale_elements(uint4& four, uint32_t both) {
    const uint32_t scale = __byte_perm(both, 0, lane_index() & 2 ? 0x3232 : 0x1010);
    const auto scaled = [&](uint32_t pair) { return multiply_pairs<DType::kF16>(pair, scale); };
    four = {scaled(four.x), scaled(four.y), scaled(four.z), scaled(four.w)};
  }
};

}  // namespace sgmm::stream
