// The block scales of a streaming CTA's weights, which each lane reads one step ahead. Four lanes
// share a row of weights. Where a block of 128 has several scales, lane t reads those of slice t.
#pragma once

#include "gemm/block_scales.cuh"
#include "gemm/stream/weights.cuh"

namespace sgmm::stream {

// A lane's scales for one step: a float32 for each half of the tile and each block of 128. For
// NVFP4 a word holds the slice's two scales instead, in float16 and multiplied by 128.
template <class Format>
struct StepScales {
  uint32_t words[2][std::max(Format::kBlocks, 1)];
};

template <class Format>
class ScaleLoader {
 public:
  // The loader goes through the tiles from `first` on. After the last one it reads scales that go
  // unused.
  __device__ ScaleLoader(const StreamedGemm& gemm, const WeightTile& first)
      : gemm_(gemm), next_tile_(first) {}

  // Starts to load the next step's scales.
  __device__ void read_next() {
    if (is_scaled()) read();
  }

  // Returns the scales that were loaded last, and starts to load the next ones.
  __device__ StepScales<Format> take() {
    StepScales<Format> taken;
#pragma unroll
    for (int i = 0; i < 2 * Format::kBlocks; ++i) {
      taken.words[i % 2][i / 2] = convert_scale<Format>(next_.words[i % 2][i / 2]);
    }
    read_next();
    return taken;
  }

 private:
  using Word = Format::ScaleWord;
  static constexpr int kBits = 8 * sizeof(Word);

  __device__ const BlockScales& scales() const { return gemm_.weights[0].b.scales; }
  __device__ bool is_scaled() const {
    return Format::kQuantized && (Format::kScaleK < kBlockK || scales().present());
  }

  __device__ void start(const WeightTile& tile) {
    const unsigned words = scales().cols / (Format::kScalePairs ? 2 : 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const WeightColumns& weights = gemm_.weights[half];
      const int col = min(tile.first_col(gemm_, half) + int(threadIdx.x / 4), gemm_.cols - 1);
      const uint64_t scale_row =
          uint64_t{unsigned(tile.group)} * unsigned(scales().rows) +
          (unsigned(weights.first_row + col) >> log2_of(scales().block_rows));
      scale_rows_[half] = static_cast<const Word*>(weights.b.scales.values) + scale_row * words +
                          own_slice() * words_per_block() / 4;
    }
    k_left_ = gemm_.a.k;
  }

  __device__ static unsigned own_slice() {
    return Format::kScaleK < kBlockK ? lane_index() % 4 : 0;
  }

  // The number of scale words in 128 of K. Only for INT4 does it vary at run time.
  __device__ unsigned words_per_block() const {
    if (Format::kElement == DType::kS4) return kBlockK >> log2_of(scales().block_k);
    return Format::kScaleK < kBlockK ? 4 : 1;
  }

  // Past a row's end, where the elements are zeros, the scales must not be NaN.
  __device__ void read() {
    if (k_left_ <= 0) {
      start(next_tile_);
      next_tile_.col += WeightTile::cols(gemm_);
    }
#pragma unroll
    for (int i = 0; i < 2 * Format::kBlocks; ++i) {
      const int half = i % 2, block = i / 2;
      const bool is_inside = int(own_slice()) * kSliceK + block * kBlockK < k_left_;
      next_.words[half][block] =
          is_inside ? load_ahead(scale_rows_[half] + block * words_per_block()) : 0;
    }
#pragma unroll
    for (const Word*& scale_row : scale_rows_) scale_row += Format::kBlocks * words_per_block();
    k_left_ -= Format::kStageK;
  }

  // The hint makes L2 also fetch the scales that follow, since one step is too short to hide
  // memory's latency. With the memory clobber of `cuda::ptx`, the mainloop would get longer.
  __device__ static uint32_t load_ahead(const Word* word) {
    uint32_t bits;
    if constexpr (kBits == 8) asm("ld.global.nc.L2::256B.u8 %0, [%1];" : "=r"(bits) : "l"(word));
    if constexpr (kBits == 16) asm("ld.global.nc.L2::256B.u16 %0, [%1];" : "=r"(bits) : "l"(word));
    if constexpr (kBits == 32) asm("ld.global.nc.L2::256B.u32 %0, [%1];" : "=r"(bits) : "l"(word));
    return bits;
  }

  const StreamedGemm& gemm_;
  WeightTile next_tile_;
  int k_left_ = 0;
  const Word* scale_rows_[2];
  StepScales<Format> next_{{{0x3f800000u}, {0x3f800000u}}};  // ones, for weights without scales
};

}  // namespace sgmm::stream
