// Brings an operand of any format into shared memory as bfloat16.
//
// A value that bfloat16 cannot hold becomes a sum of two or three *planes*, each the rounded
// remainder of those before, with 8 more bits.
#pragma once

#include "common/async_copy.cuh"
#include "common/convert.cuh"
#include "common/groups.cuh"
#include "gemm/product.h"

namespace sgmm::sm80 {

constexpr int kThreads = 256, kLines = 128, kDepth = 32, kMostPlanes = 3;

// [line][depth] or, for a K-first operand, [depth][line]. The padding spreads the banks.
constexpr int kLinePitch = kDepth + 8, kDepthPitch = kLines + 8;
using Plane = uint16_t[kLines * kLinePitch];

// The part of an operand that one tile multiplies.
struct Panel {
  int member;
  Span lines;
  Span depths;  // of the member; for a tiled operand, from the start of `member` on
};

// Each thread's raw bytes of one octet, as they arrive from memory.
struct Landing {
  uint4 low[kThreads], high[kThreads];
  uint32_t scale_words[kThreads];
};

// Eight elements that are neighbours in memory, on their way from there to the planes.
class Octet {
 public:
  __device__ Octet(const Operand& operand, const Panel& panel, Landing& landing, int index)
      : operand_(operand), panel_(panel), landing_(landing), index_(index) {}

  // Starts the copies. Octets outside the panel become zeros.
  __device__ void fetch(int depth) {
    depth += own_depth();
    if (own_line() >= panel_.lines.size || depth >= panel_.depths.size) {
      landing_.low[threadIdx.x] = landing_.high[threadIdx.x] = {};
      landing_.scale_words[threadIdx.x] = 0;
      return;
    }
    unsigned member = panel_.member, position = panel_.depths.start + depth;
    if (operand_.layout == Layout::kTiled) {
      member += position / kTile;
      position %= kTile;
    }
    fetch_elements(member, panel_.lines.start + own_line(), position);
    if (operand_.scales.values) fetch_scale(member, panel_.lines.start + own_line(), position);
  }

  // Returns whether any plane but the first got more than zeros.
  __device__ bool deposit(Plane* planes, int count) const {
    const int at = k_first() ? own_depth() * kDepthPitch + own_line() : own_line() * kLinePitch + own_depth();
    float2 values[4];
    widen(values);
    uint32_t remainder_bits = 0;
#pragma unroll 1
    for (int plane = 0; plane < count; ++plane) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = plane == count - 1 ? narrow_pair<DType::kBF16>(values[i].x, values[i].y)
                                      : take_leading_part(values[i]);
        if (plane > 0) remainder_bits |= pairs[i] & 0x7fff7fffu;
      }
      *reinterpret_cast<uint4*>(&planes[plane][at]) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    return remainder_bits != 0;
  }

 private:
  __device__ bool k_first() const { return operand_.layout == Layout::kKFirst; }
  __device__ int own_line() const {
    return k_first() ? index_ % (kLines / 8) * 8 : index_ / (kDepth / 8);
  }
  __device__ int own_depth() const {
    return k_first() ? index_ / (kLines / 8) : index_ % (kDepth / 8) * 8;
  }

  // Saturates, so that a finite value stays finite and an infinity is left in the remainder.
  __device__ static uint32_t take_leading_part(float2& values) {
    uint32_t pair;
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values.y), "f"(values.x));
    const float2 taken = widen_pair<DType::kBF16>(pair);
    values = {values.x - taken.x, values.y - taken.y};
    return pair;
  }

  __device__ void fetch_elements(uint64_t member, unsigned line, unsigned depth) {
    const unsigned rows = operand_.rows, depths = operand_.depth;
    const uint64_t element =
        k_first() ? (member * depths + depth) * rows + line : (member * rows + line) * depths + depth;
    const int bits = bits_of(operand_.dtype);
    const uint8_t* source = static_cast<const uint8_t*>(operand_.data) + element / 8 * bits;
    if (bits == 4) return copy_async<4>(&landing_.low[threadIdx.x], source);
    if (bits == 8) return copy_async<8>(&landing_.low[threadIdx.x], source);
    copy_async<16>(&landing_.low[threadIdx.x], source);
    if (bits == 32) copy_async<16>(&landing_.high[threadIdx.x], source + 16);
  }

  // A one-byte scale comes as the last byte read of its word.
  __device__ void fetch_scale(uint64_t member, unsigned line, unsigned depth) {
    const BlockScales& scales = operand_.scales;
    const unsigned row = line >> __ffs(scales.block_rows) - 1;
    const uint64_t entry = (member * unsigned(scales.rows) + row) * unsigned(scales.cols) +
                           (depth >> __ffs(scales.block_depth) - 1);
    const bool wide = scales.dtype == DType::kF32;
    scale_byte_ = entry % 4;
    copy_async(&landing_.scale_words[threadIdx.x],
               static_cast<const uint32_t*>(scales.values) + (wide ? entry : entry / 4),
               wide ? 4 : scale_byte_ + 1);
  }

  template <DType kType>
  __device__ static void widen_as(uint4 raw, float2 (&values)[4]) {
    const uint32_t words[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int bit = 2 * i * bits_of(kType);
      values[i] = widen_pair<kType>(words[bit / 32] >> bit % 32);
    }
  }

  __device__ float scale() const {
    const uint32_t word = landing_.scale_words[threadIdx.x], byte = word >> 8 * scale_byte_;
    if (operand_.scales.dtype == DType::kF32) return __uint_as_float(word);
    if (operand_.scales.dtype == DType::kE8M0) return widen_e8m0(byte);
    return widen_pair<DType::kE4M3>(byte).x;
  }

  __device__ void widen(float2 (&values)[4]) const {
    const uint4 raw = landing_.low[threadIdx.x];
    if (operand_.dtype == DType::kBF16) return widen_as<DType::kBF16>(raw, values);
    if (operand_.dtype == DType::kF16) return widen_as<DType::kF16>(raw, values);
    if (operand_.dtype == DType::kF32) {
      const uint4 halves[] = {raw, landing_.high[threadIdx.x]};
      memcpy(values, halves, sizeof(halves));
      return;
    }
    if (operand_.dtype == DType::kE4M3) {
      widen_as<DType::kE4M3>(raw, values);
    } else if (operand_.dtype == DType::kE5M2) {
      widen_as<DType::kE5M2>(raw, values);
    } else {
      widen_as<DType::kE2M1>(raw, values);
    }
    if (!operand_.scales.values) return;
    const float factor = scale();
#pragma unroll
    for (float2& pair : values) pair = {pair.x * factor, pair.y * factor};
  }

  const Operand& operand_;
  const Panel& panel_;
  Landing& landing_;
  const unsigned index_;
  int scale_byte_ = 0;
};

// An element times an 8-bit scale has at most 8 significant bits, and float16 has 11.
inline int planes_needed(const Operand& operand, bool full_precision) {
  if (operand.dtype == DType::kF32) return full_precision ? 3 : 2;
  const bool wide_scales = operand.scales.values && operand.scales.dtype == DType::kF32;
  return operand.dtype == DType::kF16 || wide_scales ? 2 : 1;
}

}  // namespace sgmm::sm80
