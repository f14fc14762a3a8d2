// Expanding MXFP4 elements for the FP8 tensor cores, with a power of two folded into them.
#pragma once

#include <cuda/ptx>

#include "common/casts.cuh"

namespace sgmm::sm90 {

// Expands a block of E2M1 codes to E4M3. Each code's magnitude selects a byte of `table`. With
// `kShiftsByDot`, a dot product does the right shifts, which spares the integer pipe.
template <bool kShiftsByDot = false>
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
    words[2 * i + 1] =
        four(kShiftsByDot ? __dp2a_lo(magnitudes, 0x100u, 0u) : magnitudes >> 16, 0x7362);
  }
}

// 2^exponent, which may be subnormal.
__device__ inline float power_of_two(int exponent) {
  return __int_as_float(exponent >= -126 ? (exponent + 127) << 23 : 1 << (exponent + 149));
}

}  // namespace sgmm::sm90
