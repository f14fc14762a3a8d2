// An operand's part of one stage: where it lies in memory, and swizzled in shared memory.
#pragma once

#include "gemm/sm80/mma.cuh"
#include "gemm/sm80/tiles.cuh"

namespace sgmm::sm80 {

// `kLines` lines of `kBytes`, swizzled so that the same chunk of eight lines fills all banks.
template <int kLines, int kBytes>
struct Box {
  uint4 chunks[kLines * kBytes / 16];

  // `skipped` further lines, a multiple of 8, cost no instruction if it is a constant.
  __device__ uint4* at(unsigned line, unsigned chunk, int skipped = 0) {
    const unsigned swizzle = kBytes == 64 ? line / 2 % 4 : line % 8;
    return chunks + (line * (kBytes / 16) + (chunk ^ swizzle)) + skipped * (kBytes / 16);
  }
};

// Loads the `index`th 16 rows from `row` on, by 32 bytes of K from chunk `chunk` on. For A that is
// one fragment as `mma` takes it, and for B two, one after the other.
template <bool kIsB, bool kMnMajor, class Box>
__device__ uint4 load_fragment(Box& box, int row, int index, int chunk) {
  const unsigned lane = lane_index(), first = lane / 8 % 2, second = lane / 16;
  const unsigned lower = kIsB ? second : first, far = kIsB ? first : second;
  if constexpr (kMnMajor) {
    return ldmatrix<true>(box.at(8 * far + lane % 8, row / 8 + 2 * index + lower, 8 * chunk));
  } else {
    return ldmatrix(box.at(row + 8 * lower + lane % 8, chunk + far, 16 * index));
  }
}

// Where the rows of one thread's pieces lie.
enum class PieceRows { kApart, kAdjacent };

// A thread's pieces of a K-major or tiled operand, each `kPieceK` elements of `kBits`.
template <int kRows, int kBits, int kStageK, int kPieceK = 128 / kBits,
          PieceRows kOrder = PieceRows::kApart>
class KMajorPieces {
  static constexpr int kAcross = kStageK / kPieceK, kRowsOfPass = kThreads / kAcross;
  static constexpr int kRowStep = kOrder == PieceRows::kApart ? kRowsOfPass : 1;

 public:
  static constexpr int kCount = kRows / kRowsOfPass;

  __device__ KMajorPieces(const Operand& operand, const Panel& panel, int plane)
      : operand_(operand), rows_left_(panel.rows.size - row(0)), k_left_(panel.ks.size - own_k()) {
    const int64_t matrix = int64_t{plane} * operand.batch + panel.matrix;
    const int64_t first = (matrix * operand.rows + panel.rows.start + row(0)) * operand.k + own_k();
    source_ = static_cast<const uint8_t*>(operand.data) + first * kBits / 8;
  }

  __device__ static int row(int piece) {
    return threadIdx.x / kAcross * (kOrder == PieceRows::kApart ? 1 : kCount) + piece * kRowStep;
  }
  __device__ static int across() { return threadIdx.x % kAcross; }

  // Calls `use(piece, source, present)` for the next step, which is number `phase` of its 128 of K.
  // What is not present must become zeros.
  template <class Use>
  __device__ void for_each(int phase, Use use) {
#pragma unroll
    for (int piece = 0; piece < kCount; ++piece) {
      const uint64_t down =
          uint64_t{unsigned(piece * kRowStep)} * (unsigned(operand_.k) / 8 * kBits);
      use(piece, source_ + down + phase * kStageK * kBits / 8,
          piece * kRowStep < rows_left_ && phase * kStageK < k_left_);
    }
    if (phase < kTile / kStageK - 1) return;
    const unsigned tiles_apart = operand_.layout == Layout::kTiled ? operand_.rows : 1;
    source_ += uint64_t{tiles_apart} * (kTile * kBits / 8);
    k_left_ -= kTile;
  }

  template <class Box>
  __device__ void fetch(Box& box, int phase) {
    for_each(phase, [&](int piece, const uint8_t* source, bool present) {
      cp_async_16(box.at(row(0), across(), piece * kRowStep), source, present);
    });
  }

 private:
  __device__ static int own_k() { return across() * kPieceK; }

  const Operand& operand_;
  const uint8_t* source_;
  int rows_left_, k_left_;
};

// The same of a 16-bit MN-major operand.
template <int kRows, int kStageK>
class MnMajorPieces {
  static constexpr int kAcross = kRows / 8, kLinesOfPass = kThreads / kAcross;

 public:
  __device__ MnMajorPieces(const Operand& operand, const Panel& panel, int plane)
      : operand_(operand), k_left_(8 * across() < panel.rows.size ? panel.ks.size - line() : 0) {
    const int64_t matrix = int64_t{plane} * operand.batch + panel.matrix;
    source_ = static_cast<const uint16_t*>(operand.data) + panel.rows.start + 8 * across() +
              (matrix * operand.k + panel.ks.start + line()) * operand.rows;
  }

  template <class Box>
  __device__ void fetch(Box& box, int) {
#pragma unroll
    for (int skipped = 0; skipped < kStageK; skipped += kLinesOfPass) {
      cp_async_16(box.at(line(), across(), skipped), source_, skipped < k_left_);
      source_ += uint64_t{kLinesOfPass} * unsigned(operand_.rows);
    }
    k_left_ -= kStageK;
  }

 private:
  __device__ static int across() { return threadIdx.x % kAcross; }
  __device__ static int line() { return threadIdx.x / kAcross; }

  const Operand& operand_;
  const uint16_t* source_;
  int k_left_;
};

}  // namespace sgmm::sm80
