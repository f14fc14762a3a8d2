// A 128 x 128 tile in shared memory, which a CTA reads rowwise or columnwise.
#pragma once

#include "common/groups.cuh"
#include "common/vectors.cuh"
#include "quantize/quantize.h"

namespace sgmm {

constexpr int kQuantizeThreads = 256;

// A piece is what one thread quantizes at a time. Eight neighbouring lanes share a row.
constexpr int kPiece = 16, kPiecesPerRow = kTile / kPiece;
constexpr int kRowsAtOnce = kQuantizeThreads / kPiecesPerRow;
using Piece = float[kPiece];

// The part of the value that a tile holds. The rest of the tile is zero.
struct Window {
  int64_t row;
  int rows, col, cols;
};

// A thread fills eight columns of every 16th row.
constexpr int kFillRows = kQuantizeThreads / (kTile / 8);
__device__ inline int fill_row() { return threadIdx.x / (kTile / 8); }
__device__ inline int fill_col() { return threadIdx.x % (kTile / 8) * 8; }

template <DType kType>
class SharedTile {
  static constexpr int kChunks = Eight<kType>::kChunks, kPerChunk = 8 / kChunks;

 public:
  __device__ void put(unsigned row, unsigned col, const Eight<kType>& eight) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks_[row][swizzle(row, col / kPerChunk + i)] = eight.chunks[i];
    }
  }

  __device__ Eight<kType> get(unsigned row, unsigned col) const {
    Eight<kType> eight;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      eight.chunks[i] = chunks_[row][swizzle(row, col / kPerChunk + i)];
    }
    return eight;
  }

  __device__ uint4* chunk_at(unsigned row, unsigned col) {
    return &chunks_[row][swizzle(row, col / kPerChunk)];
  }

  // Reads the four values from `col` on, which is a multiple of four.
  __device__ void get_four(unsigned row, unsigned col, Two<kType>& low, Two<kType>& high) const {
    struct alignas(2 * sizeof(low)) Four {
      Two<kType> low, high;
    };
    const Four four = reinterpret_cast<const Four*>(
        &chunks_[row][swizzle(row, col / kPerChunk)])[col % kPerChunk / 4];
    low = four.low, high = four.high;
  }

  // Calls `use(row, piece, values)` for this thread's pieces, in step with the rest of its warp.
  // Columnwise, a row is a column of the tile.
  template <class Use>
  __device__ void for_each_piece(Axis axis, Use use) const {
    const unsigned piece = threadIdx.x % kPiecesPerRow;
#pragma unroll 1
    for (unsigned first = 0; first < kTile; first += kRowsAtOnce) {
      const unsigned row = first + threadIdx.x / kPiecesPerRow;
      Piece values;
      if (axis == kRowwise) {
        const Eight<kType> halves[] = {get(row, kPiece * piece), get(row, kPiece * piece + 8)};
#pragma unroll
        for (int i = 0; i < kPiece; ++i) values[i] = halves[i / 8][i % 8];
      } else {
        const uint4* column = &chunks_[kPiece * piece][swizzle(kPiece * piece, row / kPerChunk)];
#pragma unroll
        for (int i = 0; i < kPiece; ++i) {
          values[i] = element(column[i * kTile / kPerChunk], row % kPerChunk);
        }
      }
      use(int(row), int(piece), values);
    }
  }

 private:
  // The eight pieces of a row, and those of a column, fall in different banks.
  __device__ static unsigned swizzle(unsigned row, unsigned chunk) {
    return chunk ^ chunk / 8 ^ row / kPiece;
  }

  __device__ static float element(const uint4& chunk, unsigned index) {
    if constexpr (kType == DType::kF32) {
      return reinterpret_cast<const float*>(&chunk)[index];
    } else {
      return upcast_pair<kType>(reinterpret_cast<const uint16_t*>(&chunk)[index]).x;
    }
  }

  uint4 chunks_[kTile][kTile / kPerChunk];
};

}  // namespace sgmm
