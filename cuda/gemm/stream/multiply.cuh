// One step of a streaming CTA's mainloop.
#pragma once

#include "gemm/sm80/mma.cuh"
#include "gemm/stream/scales.cuh"
#include "gemm/stream/tokens.cuh"

namespace sgmm::stream {

// `acc[n]` is the fragment of tokens 8n to 8n + 7. Lane 4g + t holds tokens 8n + 2t and 8n + 2t +
// 1: entries 0 and 1 for row g of the weight tile's first half, and entries 2 and 3 for its second.
using Accumulator = float[kMaxTileHeight / 8][4];

template <class Format>
struct Step {
  const uint8_t* weights;
  const StepScales<Format>& scales;
  TokenLoader<Format>::StepView tokens;

  // Adds this step's products for the first 8 * `kNTiles` tokens.
  template <int kNTiles>
  __device__ void multiply(Accumulator& acc) const {
    if constexpr (Format::kQuantized) {
#pragma unroll
      for (int block = 0; block < Format::kBlocks; ++block) multiply_block<kNTiles>(acc, block);
    } else {
      constexpr int kSlices = Format::kStageK / kSliceK;
      uint4 pairs[2][kSlices];
      WeightLoader<Format>::read(pairs[0], weights, 0, 0);
      WeightLoader<Format>::read(pairs[1], weights, 1, 0);
#pragma unroll
      for (int i = 0; i < kSlices * kNTiles; ++i) {
        const int slice = i / kNTiles, n = i % kNTiles;
        multiply_slice(acc[n], pairs[0][slice], pairs[1][slice], tokens.read(n, slice));
      }
    }
  }

 private:
  __device__ static void multiply_slice(float (&block_acc)[4], uint4 upper, uint4 lower, uint4 b) {
    sm80::mma<Format::kMmaType>(block_acc, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    sm80::mma<Format::kMmaType>(block_acc, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
  }

  template <int kNTiles>
  __device__ void multiply_block(Accumulator& acc, int block) const {
    constexpr int kSlices = kBlockK / kSliceK;
    uint4 pairs[2][kSlices];
    WeightLoader<Format>::read(pairs[0], weights, 0, block * kSlices);
    WeightLoader<Format>::read(pairs[1], weights, 1, block * kSlices);
    // Even and odd slices go to separate accumulators, which halves the chain of dependent
    // mma.syncs. That must not depend on the number of tokens, or a token's last bits would depend
    // on its neighbours.
    float block_acc[kNTiles][4] = {}, odd_acc[kNTiles][4] = {};
    constexpr bool kTwoChains = Format::kScaleK == kBlockK;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      float slice_scales[2];
#pragma unroll
      for (int half = 0; half < 2 && Format::kScaleK < kBlockK; ++half) {
        const uint32_t word = __shfl_sync(kWholeWarp, scales.words[half][block], slice, 4);
        slice_scales[half] = __uint_as_float(word);
        if constexpr (Format::kScalePairs) {
          pairs[half][slice] = scale_elements(pairs[half][slice], word, lane_index() & 2);
        }
      }
#pragma unroll
      for (int n = 0; n < kNTiles; ++n) {
        const uint4 b = tokens.read(n, block * kSlices + slice);
        if constexpr (Format::kScaleK != kSliceK) {
          multiply_slice((kTwoChains && slice % 2 ? odd_acc : block_acc)[n], pairs[0][slice],
                         pairs[1][slice], b);
        } else {
          float partial[4] = {};
          multiply_slice(partial, pairs[0][slice], pairs[1][slice], b);
          // FP8 products are so large that the weights' scale alone might overflow them, so both
          // scales apply at once. For 4-bit weights, the token scale can wait for the end of the
          // block.
          if constexpr (!Format::kPacked) promote(acc[n], partial, slice_scales, n, block);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            block_acc[n][i] = fmaf(partial[i], slice_scales[i / 2], block_acc[n][i]);
        }
      }
    }
    if constexpr (Format::kScaleK != kSliceK || Format::kPacked) {
      const auto block_scale = [&](int half) {
        return Format::kScaleK == kBlockK ? __uint_as_float(scales.words[half][block]) : 1.f;
      };
#pragma unroll
      for (int n = 0; n < kNTiles; ++n) {
#pragma unroll
        for (int i = 0; i < 4 && kTwoChains; ++i) block_acc[n][i] += odd_acc[n][i];
        promote(acc[n], block_acc[n], {block_scale(0), block_scale(1)}, n, block);
      }
    }
  }

  // Multiplies a partial sum by the weights' and the tokens' scales, and adds it to the
  // accumulator.
  __device__ void promote(float (&acc)[4], const float (&block_acc)[4],
                          const float (&weight_scales)[2], int n, int block) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      acc[i] = fmaf(block_acc[i], weight_scales[i / 2] * tokens.scale(n, i % 2, block), acc[i]);
    }
  }
};

}  // namespace sgmm::stream
