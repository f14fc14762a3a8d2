// Loads the block scales for a thread's vectors of a quantized operand, ahead of their use.
#pragma once

#include "gemm/block_scales.cuh"
#include "gemm/sm80/tiles.cuh"

namespace sgmm::sm80 {

// A step of the upcast mainloop has two slices of K. A quad, which is four neighbouring lanes,
// holds one step of a row, 16 elements in each lane. Each lane multiplies eight elements in each
// slice.
constexpr int kStepK = 64, kSliceK = 32;

// A block is `kBlockK` long, or for INT4 up to 128. Scales of 8 bits are exact in bfloat16, so they
// go into the elements whole. Wider ones are split, as gemm/block_scales.cuh explains.
template <class Loader, DType kScale, int kBlockK>
class ScaleLoader {
  static constexpr int kBits = bits_of(kScale);
  // If a block is longer than a step, all lanes of a quad need the same scales. Lane i then reads
  // only that of vector i, and the others get it by a shuffle.
  static constexpr bool kLongBlocks = kBlockK > kStepK;
  static constexpr int kOwnScales = kLongBlocks ? 1 : Loader::kCount;
  using Word = Unsigned<kBits>;

 public:
  // Whether a new block, and so a new residual, can begin at this slice.
  static constexpr __device__ bool may_rescale(int substep, int slice) {
    return kBits > 8 && (substep * kStepK + slice * kSliceK) % kBlockK == 0;
  }

  __device__ ScaleLoader(const Operand& operand, const Panel& panel)
      : operand_(operand), k_left_(operand.scales.present() ? panel.ks.size - own_k() : 0) {
    const BlockScales& scales = operand.scales;
#pragma unroll
    for (int i = 0; i < kOwnScales; ++i) {
      const int row = panel.rows.start + min(own_row(i), panel.rows.size - 1);
      const int64_t scale_row =
          int64_t{panel.matrix} * scales.rows + (row >> log2_of(scales.block_rows));
      scale_rows_[i] =
          static_cast<const Word*>(scales.values) + scale_row * scales.cols + (own_k() >> shift());
      residuals_[i] = 1.f;
    }
    read(0);
  }

  // Moves on to the next step. `substep` counts the steps within each 128 of K.
  __device__ void advance(int substep) {
    if (kLongBlocks && substep > 0) return;
#pragma unroll
    for (int i = 0; i < kOwnScales; ++i) {
      const float scale = number_from_bits<kScale>(next_[i]);
      if constexpr (kBits == 8) {
        powers_of_two_[i] = truncate_pair({scale, scale});
      } else {
        const SplitScale split = split_scale(scale);
        float before = residuals_[i];
        // The block before lies in the other slice, whose scales the other half of the quad holds.
        if (!kLongBlocks)
          before = __shfl_xor_sync(kWholeWarp, own_slice() ? before : split.residual, 2);
        rescales_[i] = rescale_factor(before, split.residual);
        powers_of_two_[i] = split.power_of_two;
        residuals_[i] = split.residual;
      }
    }
    read(kLongBlocks ? 0 : 1 - substep);
  }

  // The bfloat16 pair that multiplies the elements.
  __device__ uint32_t power_of_two(int vector, int slice) const {
    return kBits == 8 ? powers_of_two_[vector] : from_owner(powers_of_two_, vector, slice);
  }

  // The factor that rescales the accumulator of a vector's row before `slice`. The whole warp must
  // call it.
  __device__ float rescale(int vector, int slice) const {
    return from_owner(rescales_, vector, slice);
  }

  // Whether this lane holds a factor other than 1 for `slice`.
  __device__ bool needs_rescale(int slice) const {
    bool needed = false;
#pragma unroll
    for (const float factor : rescales_) needed |= factor != 1.f;
    return needed && own_slice() == slice;
  }

  // Writes each row's factor to `rescales[row]`, for the other warps.
  __device__ void publish(float* rescales) const {
    static_assert(kLongBlocks);
    if (Loader::index_in_row() < Loader::kCount) rescales[own_row(0)] = rescales_[0];
  }

 private:
  static constexpr uint32_t kOne = kScale == DType::kF32    ? 0x3f800000
                                   : kScale == DType::kBF16 ? 0x3f80
                                   : kScale == DType::kF16  ? 0x3c00
                                   : kScale == DType::kE8M0 ? 127
                                                            : 0x38;

  __device__ static int own_k() { return kLongBlocks ? 0 : 16 * Loader::index_in_row(); }
  __device__ static int own_slice() { return own_k() / kSliceK; }
  __device__ static int own_row(int i) {
    return Loader::row(kLongBlocks ? Loader::index_in_row() % Loader::kCount : i);
  }

  template <class Value>
  __device__ static Value from_owner(const Value (&values)[kOwnScales], int vector, int slice) {
    return __shfl_sync(kWholeWarp, values[vector % kOwnScales], kLongBlocks ? vector : 2 * slice,
                       4);
  }

  __device__ int shift() const {
    return log2_of(kBits > 8 && !kLongBlocks ? operand_.scales.block_k : kBlockK);
  }

  // Loads the scales of the next step. Past the end of K, or if the operand has none, they are
  // ones.
  __device__ void read(int substep) {
#pragma unroll
    for (int i = 0; i < kOwnScales; ++i) {
      next_[i] =
          substep * kStepK < k_left_ ? __ldg(scale_rows_[i] + (substep * kStepK >> shift())) : kOne;
    }
    if (!kLongBlocks && substep == 0) return;
    const unsigned tiles_apart = operand_.layout == Layout::kTiled ? operand_.scales.rows : 1;
#pragma unroll
    for (const Word*& scale_row : scale_rows_)
      scale_row += uint64_t{tiles_apart} * unsigned(kTile >> shift());
    k_left_ -= kTile;
  }

  const Operand& operand_;
  int k_left_;
  const Word* scale_rows_[kOwnScales];
  uint32_t next_[kOwnScales], powers_of_two_[kOwnScales];
  float residuals_[kOwnScales], rescales_[kOwnScales];
};

}  // namespace sgmm::sm80
