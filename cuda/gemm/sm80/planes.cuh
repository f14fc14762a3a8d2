// Brings an operand of any format into shared memory as bfloat16, for the portable kernel.
//
// A value that bfloat16 cannot hold becomes a sum of two or three planes. Each plane is the rounded
// remainder of those before it, and adds 8 bits of precision.
#pragma once

#include "common/casts.cuh"
#include "gemm/block_scales.cuh"
#include "gemm/sm80/tiles.cuh"
#include "pipeline/cp_async.cuh"

namespace sgmm::sm80 {

constexpr int kStageK = 32, kMaxPlanes = 3;

// A plane is [row][k] or, for an MN-major operand, [k][row]. The padding avoids bank conflicts.
constexpr int kKMajorPitch = kStageK + 8, kMnMajorPitch = kTileRows + 8;
using Plane = uint16_t[kTileRows * kKMajorPitch];

// In a step, each thread moves this many neighbouring elements of each operand.
constexpr int kThreadElements = kTileRows * kStageK / kThreads;

// Each thread's raw bytes, as they arrive from memory.
struct RawStage {
  uint4 chunks[kThreadElements / 4][kThreads];
  uint32_t scale_words[kThreads];
};

// Copies one thread's elements to a `RawStage`, and later converts them from there into the planes.
class PlaneLoader {
 public:
  __device__ PlaneLoader(const Operand& operand, const Panel& panel, RawStage& raw)
      : operand_(operand), raw_(raw) {
    const int64_t matrix = panel.matrix;
    const int row = panel.rows.start + own_row(), k = panel.ks.start;
    rows_left_ = panel.rows.size - own_row();
    k_size_ = panel.ks.size;
    first_element_ = mn_major() ? (matrix * operand.k + k) * operand.rows + row
                                : (matrix * operand.rows + row) * operand.k;
    const BlockScales& scales = operand.scales;
    first_scale_ = (matrix * scales.rows + (row >> log2_of(scales.block_rows))) * scales.cols;
  }

  // Starts the copies. What lies outside the panel arrives as zeros.
  __device__ void fetch(unsigned k) {
    k += own_k();
    const bool inside = rows_left_ > 0 && k < k_size_;
    const int count = !inside ? 0 : mn_major() ? rows_left_ : k_size_ - k;
    const unsigned tile = operand_.layout == Layout::kTiled ? k / kTile : 0;
    const unsigned position = k - tile * kTile, rows = operand_.rows;
    fetch_elements(first_element_ + uint64_t{mn_major() ? position : tile * kTile} * rows +
                       (mn_major() ? 0 : position),
                   count);
    const BlockScales& scales = operand_.scales;
    if (!scales.values) return;
    fetch_scale(first_scale_ + uint64_t{tile * scales.cols} * unsigned(scales.rows) +
                    (position >> log2_of(scales.block_k)),
                inside);
  }

  // Scales the elements that have arrived, and splits them into `count` planes. Returns whether any
  // plane but the first got a value other than zero.
  __device__ bool write_planes(Plane* planes, int count) const {
    const int at =
        mn_major() ? own_k() * kMnMajorPitch + own_row() : own_row() * kKMajorPitch + own_k();
    Values values;
    upcast(values);
    uint32_t remainder_bits = 0;
#pragma unroll
    for (int plane = 0; plane < kMaxPlanes && plane < count; ++plane) {
      uint32_t pairs[kThreadElements / 2];
      if (plane == count - 1) {
#pragma unroll
        for (int i = 0; i < kThreadElements / 2; ++i) {
          pairs[i] = downcast_pair<DType::kBF16>(values[i].x, values[i].y);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kThreadElements / 2; ++i) pairs[i] = take_leading_part(values[i]);
      }
#pragma unroll
      for (const uint32_t pair : pairs) remainder_bits |= plane > 0 ? pair : 0;
      auto* target = reinterpret_cast<uint4*>(&planes[plane][at]);
      target[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      target[1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
    return (remainder_bits & 0x7fff7fffu) != 0;
  }

 private:
  using Values = float2[kThreadElements / 2];

  __device__ bool mn_major() const { return operand_.layout == Layout::kMnMajor; }
  __device__ int own_row() const {
    return mn_major() ? threadIdx.x % (kTileRows / kThreadElements) * kThreadElements
                      : threadIdx.x / (kStageK / kThreadElements);
  }
  __device__ int own_k() const {
    return mn_major() ? threadIdx.x / (kTileRows / kThreadElements)
                      : threadIdx.x % (kStageK / kThreadElements) * kThreadElements;
  }

  // Rounds `values` to bfloat16, and leaves the remainders in them. The rounding saturates, so that
  // a finite value stays finite and an infinity is left in the remainder.
  __device__ static uint32_t take_leading_part(float2& values) {
    uint32_t pair;
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values.y), "f"(values.x));
    const float2 taken = upcast_pair<DType::kBF16>(pair);
    values = {values.x - taken.x, values.y - taken.y};
    return pair;
  }

  // An axis ends on a multiple of 16 bytes, so a chunk lies wholly inside or outside.
  __device__ void fetch_elements(uint64_t element, int count) {
    const int bits = bits_of(operand_.dtype);
    const auto* source =
        static_cast<const uint8_t*>(operand_.data) + (count ? element / 8 * bits : 0);
    if (bits == 4) return cp_async<8>(&raw_.chunks[0][threadIdx.x], source, count ? 8 : 0);
#pragma unroll
    for (int chunk = 0; chunk < kThreadElements / 4 && 8 * chunk < bits; ++chunk) {
      const bool inside = 128 * chunk < min(count, kThreadElements) * bits;
      cp_async<16>(&raw_.chunks[chunk][threadIdx.x], source + 16 * chunk * inside, 16 * inside);
    }
  }

  // cp.async copies aligned words. For a one-byte scale it reads the word up to that byte, and
  // zeros fill the rest.
  __device__ void fetch_scale(uint64_t entry, bool inside) {
    const bool wide = operand_.scales.dtype == DType::kF32;
    const auto* words = static_cast<const uint32_t*>(operand_.scales.values);
    scale_byte_ = entry % 4;
    cp_async(&raw_.scale_words[threadIdx.x],
             words + (!inside ? 0
                      : wide  ? entry
                              : entry / 4),
             !inside ? 0
             : wide  ? 4
                     : scale_byte_ + 1);
  }

  template <DType kType>
  __device__ void upcast_as(Values& values) const {
    uint4 chunks[ceil_div(bits_of(kType), 8)];
#pragma unroll
    for (int i = 0; 8 * i < bits_of(kType); ++i) chunks[i] = raw_.chunks[i][threadIdx.x];
    if constexpr (kType == DType::kF32) {
      memcpy(values, chunks, sizeof(chunks));
    } else {
      uint32_t words[sizeof(chunks) / 4];
      memcpy(words, chunks, sizeof(chunks));
#pragma unroll
      for (int i = 0; i < kThreadElements / 2; ++i) {
        const int bit = 2 * i * bits_of(kType);
        values[i] = upcast_pair<kType>(words[bit / 32] >> bit % 32);
      }
    }
  }

  __device__ float scale() const {
    const uint32_t word = raw_.scale_words[threadIdx.x], byte = word >> 8 * scale_byte_;
    float value;
    with_format<DType::kF32, DType::kE8M0, DType::kE4M3>(operand_.scales.dtype, [&](auto type) {
      if constexpr (type.value == DType::kF32) value = __uint_as_float(word);
      if constexpr (type.value == DType::kE8M0) value = upcast_e8m0(byte);
      if constexpr (type.value == DType::kE4M3) value = upcast_pair<type.value>(byte).x;
    });
    return value;
  }

  __device__ void upcast(Values& values) const {
    with_format<DType::kBF16, DType::kF16, DType::kF32, DType::kE4M3, DType::kE5M2, DType::kE2M1>(
        operand_.dtype, [&](auto type) { upcast_as<type.value>(values); });
    if (!operand_.scales.values) return;
    const float block_scale = scale();
#pragma unroll
    for (float2& pair : values) pair = {pair.x * block_scale, pair.y * block_scale};
  }

  const Operand& operand_;
  RawStage& raw_;
  int64_t first_element_, first_scale_;
  int rows_left_;
  unsigned k_size_;
  int scale_byte_ = 0;
};

// An element times an 8-bit scale has at most 8 significant bits, and float16 has 11.
inline int planes_needed(const Operand& operand, bool full_precision) {
  if (operand.dtype == DType::kF32) return full_precision ? 3 : 2;
  const bool wide_scales = operand.scales.values && operand.scales.dtype == DType::kF32;
  return operand.dtype == DType::kF16 || wide_scales ? 2 : 1;
}

}  // namespace sgmm::sm80
