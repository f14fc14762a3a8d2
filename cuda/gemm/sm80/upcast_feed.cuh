// The feed of a quantized operand. The thread that copied 16 elements upcasts them to bfloat16 in
// registers, once for the whole CTA, and with no instruction that Ampere lacks.
#pragma once

#include "gemm/block_scales.cuh"
#include "gemm/sm80/mainloop.cuh"

namespace sgmm::sm80 {

constexpr int kUpcastingThreads = 128;

// The scales of a thread's pieces, each read one block ahead. A block is `kBlockK` long, or for
// INT4 up to 128. Scales of 8 bits are exact in bfloat16, and the others are split.
template <class Pieces, DType kScale, int kBlockK>
class PieceScales {
  static constexpr int kBits = bits_of(kScale);
  using Word = Unsigned<kBits>;

 public:
  static constexpr __device__ bool starts_block(int phase) {
    return phase * kStageK % kBlockK == 0;
  }

  __device__ PieceScales(const Operand& operand, const Panel& panel)
      : operand_(operand), k_left_(operand.scales.present() ? panel.ks.size - own_k() : 0) {
    const BlockScales& scales = operand.scales;
#pragma unroll
    for (int piece = 0; piece < Pieces::kCount; ++piece) {
      const int row = panel.rows.start + min(Pieces::row(piece), panel.rows.size - 1);
      const int64_t line =
          int64_t{panel.matrix} * scales.rows + (row >> log2_of(scales.block_rows));
      lines_[piece] =
          static_cast<const Word*>(scales.values) + line * scales.cols + own_k() / kBlockK;
      current_[piece].rest = 1.f;
    }
    read(0);
  }

  // Moves on to the block that starts at `phase`, and gives each piece's change of unit.
  __device__ void advance(int phase, float (&changes)[Pieces::kCount]) {
#pragma unroll
    for (int piece = 0; piece < Pieces::kCount; ++piece) {
      const float scale = number_from_bits<kScale>(next_[piece]);
      if constexpr (kBits == 8) {
        current_[piece].exact = truncate_pair({scale, scale});
      } else {
        const SplitScale split = split_scale(scale);
        changes[piece] = change_of_unit(current_[piece].rest, split.rest);
        current_[piece] = split;
      }
    }
    read((phase + std::max(kBlockK / kStageK, 1)) % kStages);
  }

  __device__ uint32_t exact(int piece) const { return current_[piece].exact; }

 private:
  static constexpr uint32_t kOne = kScale == DType::kF32    ? 0x3f800000
                                   : kScale == DType::kBF16 ? 0x3f80
                                   : kScale == DType::kF16  ? 0x3c00
                                   : kScale == DType::kE8M0 ? 127
                                                            : 0x38;

  __device__ static int own_k() { return kBlockK < kStageK ? 16 * Pieces::across() : 0; }

  // Past the end of K, and without scales, they are ones.
  __device__ void read(int phase) {
    const BlockScales& scales = operand_.scales;
    const int shift = log2_of(kBits > 8 && kBlockK < kTile ? scales.block_k : kBlockK);
#pragma unroll
    for (int piece = 0; piece < Pieces::kCount; ++piece) {
      next_[piece] =
          phase * kStageK < k_left_ ? __ldg(lines_[piece] + (phase * kStageK >> shift)) : kOne;
    }
    if (phase * kStageK + std::max(kBlockK, kStageK) < kTile) return;
    const unsigned tiles_apart = operand_.layout == Layout::kTiled ? scales.rows : 1;
#pragma unroll
    for (const Word*& line : lines_) line += uint64_t{tiles_apart} * unsigned(kTile >> shift);
    k_left_ -= kTile;
  }

  const Operand& operand_;
  int k_left_;
  const Word* lines_[Pieces::kCount];
  uint32_t next_[Pieces::kCount];
  SplitScale current_[Pieces::kCount];
};

// `kElement` E4M3 stands for both FP8 types, which differ only in constants.
template <int kRows, DType kElement, DType kScale, int kBlockK>
class UpcastFeed {
  using Pieces = KMajorPieces<kRows, bits_of(kElement), kStageK, kUpcastingThreads, 16>;
  using Scales = PieceScales<Pieces, kScale, kBlockK>;
  using Codes = std::conditional_t<is_fp8(kElement), uint4, uint2>;

 public:
  struct Shared {
    Box<kRows, 2 * kStageK> boxes[2];
    Codes landed[kStages][Pieces::kCount][kUpcastingThreads];
    float unit_changes[2][kRows];

    __device__ auto& box(int phase) { return boxes[phase % 2]; }
    __device__ float unit_change(int phase, int row) const { return unit_changes[phase % 2][row]; }
  };

  __device__ UpcastFeed(const Operand& operand, const Panel& panel, int)
      : operand_(operand), pieces_(operand, panel, 0), scales_(operand, panel) {}

  static constexpr __device__ bool may_change_unit(int phase) {
    return bits_of(kScale) > 8 && Scales::starts_block(phase);
  }

  __device__ void fetch(Shared& shared, int phase) {
    pieces_.for_each(phase, [&](int piece, const uint8_t* source, bool present) {
      Codes* target = &shared.landed[phase][piece][threadIdx.x % kUpcastingThreads];
      if constexpr (is_fp8(kElement)) {
        cp_async_16(target, source, present);
      } else {
        cp_async<8>(target, present ? source : operand_.data, 8 * present);
      }
    });
  }

  // Returns whether one of this thread's rows changes its unit.
  __device__ bool take_scales(Shared& shared, int phase) {
    float changes[Pieces::kCount];
    if (Scales::starts_block(phase)) scales_.advance(phase, changes);
    bool changed = false;
#pragma unroll
    for (int piece = 0; piece < Pieces::kCount && may_change_unit(phase); ++piece) {
      if (Pieces::across() == 0)
        shared.unit_changes[phase % 2][Pieces::row(piece)] = changes[piece];
      changed |= changes[piece] != 1.f;
    }
    return changed;
  }

  // Apart from `upcast`, since the compiler would let no load pass its stores.
  __device__ void read_codes(const Shared& shared, int phase) {
#pragma unroll
    for (int piece = 0; piece < Pieces::kCount; ++piece)
      codes_[piece] = shared.landed[phase][piece][threadIdx.x % kUpcastingThreads];
  }

  __device__ void upcast(Shared& shared, int phase) const {
#pragma unroll
    for (int piece = 0; piece < Pieces::kCount; ++piece) {
      const Codes codes = codes_[piece];
      uint32_t words[sizeof(codes) / 4], pairs[8], scale = scales_.exact(piece);
      memcpy(words, &codes, sizeof(codes));
      if constexpr (is_fp8(kElement)) scale = has_non_finite(words) ? 0x7fff7fffu : scale;
#pragma unroll
      for (int i = 0; i < 8; ++i) pairs[i] = multiply_pairs(pair_of(words, i), scale);
      const int row = Pieces::row(0), chunk = 2 * Pieces::across(),
                skipped = Pieces::row(piece) - row;
      *shared.box(phase).at(row, chunk, skipped) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      *shared.box(phase).at(row, chunk + 1, skipped) = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
  }

 private:
  __device__ bool is_e4m3() const { return operand_.dtype == DType::kE4M3; }

  // Moving their bits would make such codes finite. They make their row's results NaN anyway.
  __device__ bool has_non_finite(const uint32_t (&words)[4]) const {
    uint32_t carries = 0;
#pragma unroll
    for (const uint32_t word : words) {
      carries |= (word & 0x7f7f7f7fu) + (is_e4m3() ? 0x01010101u : 0x04040404u);
    }
    return carries & 0x80808080u;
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
  Codes codes_[Pieces::kCount];
};

}  // namespace sgmm::sm80
