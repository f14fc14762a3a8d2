// Expanding MXFP4 elements for the FP8 tensor cores, with a power of two folded into them.
#pragma once

#include <cuda/ptx>

#include "common/casts.cuh"

namespace sgmm::sm90 {

// Returns `word >> 16` by a dot product, which spares the integer pipe.
__device__ inline uint32_t upper_half(uint32_t word) { return __dp2a_lo(word, 0x100u, 0u); }

// Expands a block of E2M1 codes to E4M3. Each code's magnitude selects a byte of `table`.
__device__ inline void expand_block(uint32_t (&words)[8], uint4 block, uint2 table) {
  const uint32_t eights[] = {block.x, block.y, block.z, block.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Given a plain `&`, the compiler would mask each half of the word separately.
    const uint32_t codes = eights[i], magnitudes = select_bits(0x77777777u, codes, 0);
    // An odd code's sign is already the top bit of a byte. The shift puts an even code's there.
    const auto four = [&](uint32_t selector, uint32_t sign_bytes) {
      return cuda::ptx::prmt(table.x, table.y, selector) |
             (cuda::ptx::prmt(codes << 4, codes, sign_bytes) & 0x80808080u);
    };
    words[2 * i] = four(magnitudes, 0x5140);
    words[2 * i + 1] = four(upper_half(magnitudes), 0x7362);
  }
}

// The same with less work for the integer pipe, if all E4M3 codes are even. `tables` has the eight
// positive codes, and then half of each negative one. No byte of those has its top bit set, so a
// selector that has its own set gives zero. Each element thus comes from one of two lookups.
__device__ inline void expand_by_sign(uint32_t (&words)[8], uint4 block,
                                      const uint32_t (&tables)[4]) {
  const auto four = [&](uint32_t codes, uint32_t negated) {
    return cuda::ptx::prmt(tables[0], tables[1], codes) +
           2 * cuda::ptx::prmt(tables[2], tables[3], negated);
  };
  const uint32_t eights[] = {block.x, block.y, block.z, block.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t codes = eights[i], negated = codes ^ 0x88888888u;
    words[2 * i] = four(codes, negated);
    words[2 * i + 1] = four(upper_half(codes), upper_half(negated));
  }
}

// 2^exponent, which may be subnormal.
__device__ inline float power_of_two(int exponent) {
  return __int_as_float(exponent >= -126 ? (exponent + 127) << 23 : 1 << (exponent + 149));
}

}  // namespace sgmm::sm90
