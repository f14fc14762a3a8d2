// Loads a quantized operand for the upcast mainloop. The thread that copies a vector of 16 elements
// also upcasts it to bfloat16, in registers. So each element is converted once for the whole CTA,
// and only with instructions that Ampere has.
#pragma once

#include "gemm/sm80/loaders.cuh"
#include "gemm/sm80/scale_loader.cuh"

namespace sgmm::sm80 {

// `kElement` E4M3 stands for both FP8 types, which differ only in constants.
template <int kRows, ThreadRows kOrder, DType kElement, DType kScale, int kBlockK>
class UpcastLoader {
  using Codes = std::conditional_t<is_fp8(kElement), uint4, uint2>;

 public:
  using Loader = KMajorLoader<kRows, bits_of(kElement), kStepK, 16, kOrder>;
  using Scales = ScaleLoader<Loader, kScale, kBlockK>;
  using RawStages = Codes[2][Loader::kCount][kThreads];

  // `chunk` tells which eight of a step's 64 elements this lane multiplies in `slice`. A dot
  // product may take K in any order, so lane t of a quad usually keeps to its own vector. But if
  // the accumulator can be rescaled between the slices, each slice must be 32 consecutive elements:
  //                      slice 0      slice 1
  //   usually            chunk 2t     chunk 2t + 1
  //   kSlicesInOrder     chunk t      chunk 4 + t
  static constexpr bool kSlicesInOrder = Scales::may_rescale(0, 1);
  __device__ static int chunk(int slice) {
    return kSlicesInOrder ? 4 * slice + Loader::index_in_row() : 2 * Loader::index_in_row() + slice;
  }

  __device__ UpcastLoader(const Operand& operand, const Panel& panel)
      : operand_(operand), loader_(operand, panel, 0), scales_(operand, panel) {}

  __device__ const Scales& scales() const { return scales_; }

  __device__ void fetch(RawStages& raw, int substep) {
    loader_.for_each(substep, [&](int vector, const uint8_t* source, bool present) {
      Codes* target = &raw[substep][vector][threadIdx.x];
      if constexpr (is_fp8(kElement)) {
        cp_async_16(target, source, present);
      } else {
        cp_async<8>(target, present ? source : operand_.data, 8 * present);
      }
    });
  }

  // Moves on to the next step, once this thread's copies of it have landed.
  __device__ void advance(const RawStages& raw, int substep) {
    scales_.advance(substep);
    if (kSlicesInOrder) __syncwarp();
#pragma unroll
    for (int vector = 0; vector < Loader::kCount; ++vector) {
      const Codes* own = &raw[substep][vector][threadIdx.x];
      Codes codes = *own;
      if constexpr (kSlicesInOrder) {
        const auto* quad_words = reinterpret_cast<const uint32_t*>(own - Loader::index_in_row());
        codes = {quad_words[chunk(0)], quad_words[chunk(1)]};
      }
      memcpy(words_[vector], &codes, sizeof(codes));
      factors_[vector] = scales_.power_of_two(vector, 0);
      if constexpr (is_fp8(kElement)) {
        if (has_non_finite(words_[vector])) factors_[vector] = 0x7fff7fffu;
      }
    }
    if (kSlicesInOrder) __syncwarp();
  }

  // The eight elements of `chunk(slice)` in the row of `vector`, upcast and scaled.
  __device__ uint4 upcast(int vector, int slice) const {
    const uint32_t factor =
        kSlicesInOrder && slice ? scales_.power_of_two(vector, 1) : factors_[vector];
    const auto pair = [&](int i) {
      return multiply_pairs(pair_of(words_[vector], 4 * slice + i), factor);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  static constexpr int kWords = sizeof(Codes) / 4;

  __device__ bool is_e4m3() const { return operand_.dtype == DType::kE4M3; }

  // Whether any FP8 code is NaN or infinite. `pair_of` would turn it into a finite number, so
  // `advance` makes the vector's scale NaN instead. The addition carries into a code's sign bit
  // only if that code, or the one below it, is not finite.
  __device__ bool has_non_finite(const uint32_t (&words)[kWords]) const {
    uint32_t flips = 0;
#pragma unroll
    for (const uint32_t word : words)
      flips |= (word + (is_e4m3() ? 0x01010101u : 0x04040404u)) ^ word;
    return flips & 0x80808080u;
  }

  // Upcasts elements 2i and 2i + 1. A float's bits move to bfloat16's lowest exponents, and a power
  // of two then corrects the exponent's bias.
  __device__ uint32_t pair_of(const uint32_t* words, int i) const {
    if constexpr (is_fp8(kElement)) {
      uint32_t extended;  // each byte with its sign in the byte above
      asm("prmt.b32 %0, %1, %1, %2;"
          : "=r"(extended)
          : "r"(words[i / 2]), "r"(i % 2 ? 0xb3a2 : 0x9180));
      const uint32_t small =
          extended * (is_e4m3() ? 16 : 32) & (is_e4m3() ? 0x87f087f0u : 0x8fe08fe0u);
      return multiply_pairs(small, power_pair(is_e4m3() ? 127 + 120 : 127 + 112));
    } else {
      const uint32_t byte = __byte_perm(words[i / 4], 0, 0x4440 + i % 4);
      if constexpr (kElement == DType::kS4) return upcast_int4_halves<DType::kBF16>(byte * 0x1001);
      return multiply_pairs(spread_e2m1_pair(byte), power_pair(127 + kSpreadBinades));
    }
  }

  const Operand& operand_;
  Loader loader_;
  Scales scales_;
  uint32_t words_[Loader::kCount][kWords], factors_[Loader::kCount];
};

}  // namespace sgmm::sm80
