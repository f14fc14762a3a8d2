// The block scales of a thread's pieces of a quantized operand, each read one block ahead.
#pragma once

#include "gemm/block_scales.cuh"
#include "gemm/sm80/tiles.cuh"

namespace sgmm::sm80 {

// The four lanes of a quad share a row's step, and each multiplies a part of both its slices.
constexpr int kStepK = 64, kSliceK = 32;

// A block is `kBlockK` long, or for INT4 up to 128. Scales of 8 bits are exact in bfloat16, and the
// others are split.
template <class Pieces, DType kScale, int kBlockK>
class PieceScales {
  static constexpr int kBits = bits_of(kScale);
  // A quad whose pieces lie in the same blocks reads the scale of one piece in each lane.
  static constexpr bool kWide = kBlockK > kStepK;
  static constexpr int kOwn = kWide ? 1 : Pieces::kCount;
  using Word = Unsigned<kBits>;

 public:
  static constexpr __device__ bool may_change_unit(int phase, int slice) {
    return kBits > 8 && (phase * kStepK + slice * kSliceK) % kBlockK == 0;
  }

  __device__ PieceScales(const Operand& operand, const Panel& panel)
      : operand_(operand), k_left_(operand.scales.present() ? panel.ks.size - own_k() : 0) {
    const BlockScales& scales = operand.scales;
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const int row = panel.rows.start + min(own_row(own), panel.rows.size - 1);
      const int64_t line =
          int64_t{panel.matrix} * scales.rows + (row >> log2_of(scales.block_rows));
      lines_[own] =
          static_cast<const Word*>(scales.values) + line * scales.cols + (own_k() >> shift());
      rests_[own] = 1.f;
    }
    read(0);
  }

  // Moves on to the next step, which is number `phase` of its 128 of K.
  __device__ void advance(int phase) {
    if (kWide && phase > 0) return;
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const float scale = number_from_bits<kScale>(next_[own]);
      if constexpr (kBits == 8) {
        exact_[own] = truncate_pair({scale, scale});
      } else {
        const SplitScale split = split_scale(scale);
        float before = rests_[own];
        if (!kWide) before = __shfl_xor_sync(kWholeWarp, own_slice() ? before : split.rest, 2);
        changes_[own] = change_of_unit(before, split.rest);
        exact_[own] = split.exact;
        rests_[own] = split.rest;
      }
    }
    read(kWide ? 0 : 1 - phase);
  }

  // The bfloat16 pair that multiplies the elements.
  __device__ uint32_t exact(int piece, int slice) const {
    return kBits == 8 ? exact_[piece] : from_owner(exact_, piece, slice);
  }

  // What takes the piece's sums into the unit of `slice`. For the whole warp.
  __device__ float change(int piece, int slice) const { return from_owner(changes_, piece, slice); }

  // Whether this lane has seen a change other than 1.
  __device__ bool changes_unit(int slice) const {
    bool changes = false;
#pragma unroll
    for (const float change : changes_) changes |= change != 1.f;
    return changes && own_slice() == slice;
  }

  // Puts each row's change in its place.
  __device__ void publish(float* changes) const {
    static_assert(kWide);
    if (Pieces::across() < Pieces::kCount) changes[own_row(0)] = changes_[0];
  }

 private:
  static constexpr uint32_t kOne = kScale == DType::kF32    ? 0x3f800000
                                   : kScale == DType::kBF16 ? 0x3f80
                                   : kScale == DType::kF16  ? 0x3c00
                                   : kScale == DType::kE8M0 ? 127
                                                            : 0x38;

  __device__ static int own_k() { return kWide ? 0 : 16 * Pieces::across(); }
  __device__ static int own_slice() { return own_k() / kSliceK; }
  __device__ static int own_row(int own) {
    return Pieces::row(kWide ? Pieces::across() % Pieces::kCount : own);
  }

  template <class Value>
  __device__ static Value from_owner(const Value (&values)[kOwn], int piece, int slice) {
    return __shfl_sync(kWholeWarp, values[piece % kOwn], kWide ? piece : 2 * slice, 4);
  }

  __device__ int shift() const {
    return log2_of(kBits > 8 && !kWide ? operand_.scales.block_k : kBlockK);
  }

  // Past the end of K, and without scales, they are ones.
  __device__ void read(int phase) {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      next_[own] =
          phase * kStepK < k_left_ ? __ldg(lines_[own] + (phase * kStepK >> shift())) : kOne;
    }
    if (!kWide && phase == 0) return;
    const unsigned tiles_apart = operand_.layout == Layout::kTiled ? operand_.scales.rows : 1;
#pragma unroll
    for (const Word*& line : lines_) line += uint64_t{tiles_apart} * unsigned(kTile >> shift());
    k_left_ -= kTile;
  }

  const Operand& operand_;
  int k_left_;
  const Word* lines_[kOwn];
  uint32_t next_[kOwn], exact_[kOwn];
  float rests_[kOwn], changes_[kOwn];
};

}  // namespace sgmm::sm80
