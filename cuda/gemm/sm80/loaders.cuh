// Copying an operand from global memory into swizzled shared memory, and from there into fragments.
#pragma once

#include "gemm/sm80/mma.cuh"
#include "gemm/sm80/tiles.cuh"

namespace sgmm::sm80 {

// One operand's part of a pipeline stage: `kRows` rows of `kBytes`, in chunks of 16 bytes. The
// swizzle puts the same chunk of eight neighbouring rows in different banks, as ldmatrix needs.
template <int kRows, int kBytes>
struct SmemTile {
  uint4 chunks[kRows * kBytes / 16];

  // The address of a chunk in row `row + offset`. `offset` is a multiple of 8, so it leaves the
  // swizzle as it is, and costs no instruction if it is a constant.
  __device__ uint4* at(unsigned row, unsigned chunk, int offset = 0) {
    const unsigned swizzle = kBytes == 64 ? row / 2 % 4 : row % 8;
    return chunks + (row * (kBytes / 16) + (chunk ^ swizzle)) + offset * (kBytes / 16);
  }
};

// Loads 16 rows, from `row + 16 * index` on, by 32 bytes of K, from `chunk` on. For A that is one
// fragment of `mma`. For B it is two fragments of 8 rows: (x, y) and (z, w).
template <bool kIsB, bool kMnMajor, class SmemTile>
__device__ uint4 load_fragment(SmemTile& smem, int row, int index, int chunk) {
  const unsigned lane = lane_index(), first = lane / 8 % 2, second = lane / 16;
  const unsigned row_half = kIsB ? second : first, k_half = kIsB ? first : second;
  if constexpr (kMnMajor) {
    return ldmatrix<true>(
        smem.at(8 * k_half + lane % 8, row / 8 + 2 * index + row_half, 8 * chunk));
  } else {
    return ldmatrix(smem.at(row + 8 * row_half + lane % 8, chunk + k_half, 16 * index));
  }
}

// Whether one thread's rows are spread over the tile, or are neighbours.
enum class ThreadRows { kStrided, kAdjacent };

// Copies a K-major or tiled operand, one step of `kStageK` at a time. In a step, each thread copies
// `kCount` vectors of `kVectorK` elements, all at the same K but in different rows. With four
// threads to a row and two vectors for each, thread 5 has the second vector of rows 1 and 65
// (kStrided), or of rows 2 and 3 (kAdjacent).
template <int kRows, int kBits, int kStageK, int kVectorK = 128 / kBits,
          ThreadRows kOrder = ThreadRows::kStrided>
class KMajorLoader {
  static constexpr int kThreadsPerRow = kStageK / kVectorK,
                       kRowsPerPass = kThreads / kThreadsPerRow;
  static constexpr int kRowStep = kOrder == ThreadRows::kStrided ? kRowsPerPass : 1;

 public:
  static constexpr int kCount = kRows / kRowsPerPass;

  __device__ KMajorLoader(const Operand& operand, const Panel& panel, int plane)
      : operand_(operand), rows_left_(panel.rows.size - row(0)), k_left_(panel.ks.size - own_k()) {
    const int64_t matrix = int64_t{plane} * operand.batch + panel.matrix;
    const int64_t first = (matrix * operand.rows + panel.rows.start + row(0)) * operand.k + own_k();
    source_ = static_cast<const uint8_t*>(operand.data) + first * kBits / 8;
  }

  __device__ static int row(int vector) {
    return threadIdx.x / kThreadsPerRow * (kOrder == ThreadRows::kStrided ? 1 : kCount) +
           vector * kRowStep;
  }
  __device__ static int index_in_row() { return threadIdx.x % kThreadsPerRow; }

  // Calls `use(vector, source, present)` for this thread's vectors of the next step. `substep`
  // counts the steps within each 128 of K. A vector that is not present lies outside the operand,
  // and must become zeros.
  template <class Use>
  __device__ void for_each(int substep, Use use) {
#pragma unroll
    for (int vector = 0; vector < kCount; ++vector) {
      const uint64_t row_offset =
          uint64_t{unsigned(vector * kRowStep)} * (unsigned(operand_.k) / 8 * kBits);
      use(vector, source_ + row_offset + substep * kStageK * kBits / 8,
          vector * kRowStep < rows_left_ && substep * kStageK < k_left_);
    }
    if (substep < kTile / kStageK - 1) return;
    const unsigned tiles_apart = operand_.layout == Layout::kTiled ? operand_.rows : 1;
    source_ += uint64_t{tiles_apart} * (kTile * kBits / 8);
    k_left_ -= kTile;
  }

  template <class SmemTile>
  __device__ void fetch(SmemTile& smem, int substep) {
    for_each(substep, [&](int vector, const uint8_t* source, bool present) {
      cp_async_16(smem.at(row(0), index_in_row(), vector * kRowStep), source, present);
    });
  }

 private:
  __device__ static int own_k() { return index_in_row() * kVectorK; }

  const Operand& operand_;
  const uint8_t* source_;
  int rows_left_, k_left_;
};

// Copies a 16-bit MN-major operand. Each row of its `SmemTile` holds one value of K.
template <int kRows, int kStageK>
class MnMajorLoader {
  static constexpr int kThreadsPerRow = kRows / 8, kKPerPass = kThreads / kThreadsPerRow;

 public:
  __device__ MnMajorLoader(const Operand& operand, const Panel& panel, int plane)
      : operand_(operand),
        k_left_(8 * index_in_row() < panel.rows.size ? panel.ks.size - own_k() : 0) {
    const int64_t matrix = int64_t{plane} * operand.batch + panel.matrix;
    source_ = static_cast<const uint16_t*>(operand.data) + panel.rows.start + 8 * index_in_row() +
              (matrix * operand.k + panel.ks.start + own_k()) * operand.rows;
  }

  template <class SmemTile>
  __device__ void fetch(SmemTile& smem, int) {
#pragma unroll
    for (int offset = 0; offset < kStageK; offset += kKPerPass) {
      cp_async_16(smem.at(own_k(), index_in_row(), offset), source_, offset < k_left_);
      source_ += uint64_t{kKPerPass} * unsigned(operand_.rows);
    }
    k_left_ -= kStageK;
  }

 private:
  __device__ static int index_in_row() { return threadIdx.x % kThreadsPerRow; }
  __device__ static int own_k() { return threadIdx.x / kThreadsPerRow; }

  const Operand& operand_;
  const uint16_t* source_;
  int k_left_;
};

}  // namespace sgmm::sm80
