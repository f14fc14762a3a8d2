// The feed of a quantized operand. The thread that copied a piece of 16 elements upcasts them to
// bfloat16 in registers, once for the whole CTA, and with no instruction that Ampere lacks.
#pragma once

#include "gemm/sm80/boxes.cuh"
#include "gemm/sm80/piece_scales.cuh"

namespace sgmm::sm80 {

// `kElement` E4M3 stands for both FP8 types, which differ only in constants.
template <int kRows, PieceRows kOrder, DType kElement, DType kScale, int kBlockK>
class UpcastFeed {
  using Codes = std::conditional_t<is_fp8(kElement), uint4, uint2>;

 public:
  using Pieces = KMajorPieces<kRows, bits_of(kElement), kStepK, 16, kOrder>;
  using Scales = PieceScales<Pieces, kScale, kBlockK>;
  using Landed = Codes[2][Pieces::kCount][kThreads];

  // Which eight of a step's elements this lane multiplies in `slice`: half of its own piece, unless
  // the unit can change between slices.
  static constexpr bool kSlicesInOrder = Scales::may_change_unit(0, 1);
  __device__ static int chunk(int slice) {
    return kSlicesInOrder ? 4 * slice + Pieces::across() : 2 * Pieces::across() + slice;
  }

  __device__ UpcastFeed(const Operand& operand, const Panel& panel)
      : operand_(operand), pieces_(operand, panel, 0), scales_(operand, panel) {}

  __device__ const Scales& scales() const { return scales_; }

  __device__ void fetch(Landed& landed, int phase) {
    pieces_.for_each(phase, [&](int piece, const uint8_t* source, bool present) {
      Codes* target = &landed[phase][piece][threadIdx.x];
      if constexpr (is_fp8(kElement)) {
        cp_async_16(target, source, present);
      } else {
        cp_async<8>(target, present ? source : operand_.data, 8 * present);
      }
    });
  }

  // Moves on to the next step, once this thread's copies of it have landed.
  __device__ void advance(const Landed& landed, int phase) {
    scales_.advance(phase);
    if (kSlicesInOrder) __syncwarp();
#pragma unroll
    for (int piece = 0; piece < Pieces::kCount; ++piece) {
      const Codes* own = &landed[phase][piece][threadIdx.x];
      Codes codes = *own;
      if constexpr (kSlicesInOrder) {
        const auto* of_quad = reinterpret_cast<const uint32_t*>(own - Pieces::across());
        codes = {of_quad[chunk(0)], of_quad[chunk(1)]};
      }
      memcpy(words_[piece], &codes, sizeof(codes));
      factors_[piece] = scales_.exact(piece, 0);
      if constexpr (is_fp8(kElement)) {
        if (has_non_finite(words_[piece])) factors_[piece] = 0x7fff7fffu;
      }
    }
    if (kSlicesInOrder) __syncwarp();
  }

  // The eight elements of `chunk(slice)`.
  __device__ uint4 upcast(int piece, int slice) const {
    const uint32_t factor = kSlicesInOrder && slice ? scales_.exact(piece, 1) : factors_[piece];
    const auto pair = [&](int i) {
      return multiply_pairs(pair_of(words_[piece], 4 * slice + i), factor);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  static constexpr int kWords = sizeof(Codes) / 4;

  __device__ bool is_e4m3() const { return operand_.dtype == DType::kE4M3; }

  // Moving their bits would make such codes finite. They make their row's results NaN anyway. The
  // sum carries into a code's sign only if that code, or the one below it, is not finite.
  __device__ bool has_non_finite(const uint32_t (&words)[kWords]) const {
    uint32_t flips = 0;
#pragma unroll
    for (const uint32_t word : words)
      flips |= (word + (is_e4m3() ? 0x01010101u : 0x04040404u)) ^ word;
    return flips & 0x80808080u;
  }

  // Elements 2i and 2i + 1. The bits of a float land on bfloat16's lowest exponents.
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
      return multiply_pairs(spread_e2m1_pair(byte), power_pair(127 + 126));
    }
  }

  const Operand& operand_;
  Pieces pieces_;
  Scales scales_;
  uint32_t words_[Pieces::kCount][kWords], factors_[Pieces::kCount];
};

}  // namespace sgmm::sm80
