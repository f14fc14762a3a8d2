// Block-scaled weights, upcast to bfloat16 in registers. That is exact for FP8 and FP4. An INT4
// element times its bfloat16 scale is rounded to bfloat16.
#pragma once

#include "common/casts.cuh"
#include "common/groups.cuh"

namespace sgmm::sm90 {

// Converts a scale of 8 bits to bfloat16, in both halves of a pair.
template <DType kScale>
__device__ uint32_t upcast_scale(uint32_t byte) {
  if constexpr (kScale == DType::kE4M3) {
    const float scale = upcast_pair<kScale>(byte).x;
    return truncate_pair({scale, scale});
  } else {
    // Byte 0 is the subnormal 2^-127. Byte 255 lands on infinity, and 0 * s + s makes that NaN.
    const auto pair = as_half2<DType::kBF16>(max(power_pair(byte), 0x00400040u));
    return as_word(__hfma2(pair, as_half2<DType::kBF16>(0), pair));
  }
}

// Does what `spread_e2m1_pair` does, for the eight codes of a word. Pair i gets codes i and i + 4.
__device__ inline void spread_e2m1_word(uint32_t word, uint32_t (&pairs)[4]) {
  constexpr uint32_t kFieldMask = 0x81c081c0u, kMagnitudes = 0x01dc01dcu;
  // Each 16-bit half gets two codes: one at its final bits, and one four bits below them.
  const uint32_t low = select_bits(kMagnitudes, word << 2, word << 8);
  const uint32_t high = select_bits(kMagnitudes, word >> 6, word);
  pairs[0] = low << 4 & kFieldMask;
  pairs[1] = low & kFieldMask;
  pairs[2] = high << 4 & kFieldMask;
  pairs[3] = high & kFieldMask;
}

// Converts the eight 4-bit codes of a word to bfloat16. Pair i gets codes i and i + 4. INT4 comes
// out exact, and FP4 as `spread_e2m1_word` leaves it.
template <DType kElement>
__device__ void unpack_word(uint32_t word, uint32_t (&pairs)[4]) {
  if constexpr (kElement == DType::kE2M1) {
    spread_e2m1_word(word, pairs);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = upcast_int4_halves<DType::kBF16>(word >> 4 * i);
  }
}

// Spread FP4 elements are 2^126 too small, which takes a multiplication to correct. That factor can
// be folded into an E8M0 scale whose byte is at most `kLargestFolding`; a larger one would
// overflow.
constexpr uint32_t kLargestFolding = 128;

// Reads this lane's part of one row of weights from a swizzled TMA box. `kBlock` elements share a
// scale. `kReordered` says that the tokens were reordered, as token_order.cuh explains.
template <DType kElement, DType kScale, int kBlock, bool kReordered>
class WeightRow {
 public:
  static constexpr int kStageK = 128, kBytes = bytes_of(kElement, kStageK);

  __device__ explicit WeightRow(int row)
      : offset_((row * kBytes + (kBytes == 128 ? row % 8 : row / 2 % 4) * 16) ^
                (kReordered ? lane_index() % 4 * 16 : 0)) {}

  // The scale byte of one of the pairs that `upcast` gives.
  __device__ static uint32_t scale_of(const uint8_t* scales, int step, int pair) {
    if (kReordered) return scales[lane_index() % 4 * (32 / kBlock) + 8 * step / kBlock];
    return scales[(32 * step + 8 * pair) / kBlock];
  }

  static constexpr bool kMayFold = kElement == DType::kE2M1 && kScale == DType::kE8M0;

  // Gives this lane's scaled weights for token elements 32 * step to 32 * step + 31: one pair for
  // each eight. For a float32 scale, `scales` points to its power of two, as a bfloat16 pair.
  template <bool kFolding>
  __device__ void upcast(const uint8_t* box, const uint8_t* scales, int step,
                         uint32_t (&pairs)[4]) const {
    read(box, step, pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kScale == DType::kF32) {
        pairs[i] = multiply_pairs(pairs[i], *reinterpret_cast<const uint32_t*>(scales));
        continue;
      }
      if constexpr (kScale == DType::kBF16) {
        const uint32_t scale = reinterpret_cast<const uint16_t*>(scales)[32 * step / kBlock];
        pairs[i] = multiply_pairs(pairs[i], __byte_perm(scale, 0, 0x1010));
        continue;
      }
      const uint32_t byte = scale_of(scales, step, i);
      if (kElement == DType::kE2M1 && !kFolding)
        pairs[i] = multiply_pairs(pairs[i], power_pair(127 + kSpreadBinades));
      pairs[i] = multiply_pairs(
          pairs[i], kFolding ? power_pair(byte + kSpreadBinades) : upcast_scale<kScale>(byte));
    }
  }

 private:
  __device__ void read(const uint8_t* box, int step, uint32_t (&pairs)[4]) const {
    if constexpr (kReordered) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(box + offset_);
      const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
      spread_e2m1_word(words[step], pairs);
    } else if constexpr (bits_of(kElement) == 4) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(box + (offset_ ^ 16 * step));
      const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t byte = __byte_perm(words[i], 0, 0x4440 + lane_index() % 4);
        pairs[i] = kElement == DType::kS4 ? upcast_int4_halves<DType::kBF16>(byte * 0x1001)
                                          : spread_e2m1_pair(byte);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = ((offset_ + lane_index() % 4 * 2) ^ 16 * (2 * step + i / 2)) + i % 2 * 8;
        pairs[i] =
            truncate_pair(upcast_pair<kElement>(*reinterpret_cast<const uint16_t*>(box + at)));
      }
    }
  }

  int offset_;  // of the first 16 bytes that this lane reads
};

}  // namespace sgmm::sm90
