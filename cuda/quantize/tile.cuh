// A 128 x 128 tile in shared memory, which a CTA reads rowwise or columnwise.
#pragma once

#include "common/casts.cuh"
#include "common/groups.cuh"

namespace sgmm {

constexpr int kQuantizeThreads = 256;

// A piece is what one thread quantizes at a time. Eight neighbouring lanes share a row.
constexpr int kPiece = 16, kPiecesPerRow = kTile / kPiece;
constexpr int kRowsAtOnce = kQuantizeThreads / kPiecesPerRow;
using Piece = float[kPiece];

enum Axis { kRowwise, kColumnwise };

// Eight neighbouring values as they lie in memory.
template <DType kType>
struct Eight {
  static constexpr int kChunks = bits_of(kType) / 16;
  uint4 chunks[kChunks];

  __device__ static Eight load(const void* array, int64_t index) {
    const uint4* source = static_cast<const uint4*>(array) + (index >> 3) * kChunks;
    Eight eight;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) eight.chunks[i] = __ldg(source + i);
    return eight;
  }

  __device__ void store(void* array, int64_t index) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      static_cast<uint4*>(array)[(index >> 3) * kChunks + i] = chunks[i];
    }
  }

  __device__ static Eight round(const float (&values)[8]) {
    uint32_t words[4 * kChunks];
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      if constexpr (kType == DType::kF32) {
        words[i] = __float_as_uint(values[i]);
      } else {
        words[i] = downcast_pair<kType>(values[2 * i], values[2 * i + 1]);
      }
    }
    Eight eight;
    memcpy(eight.chunks, words, sizeof(words));
    return eight;
  }

  __device__ float operator[](int index) const {
    uint32_t words[4 * kChunks];
    memcpy(words, chunks, sizeof(words));
    if constexpr (kType == DType::kF32) {
      return __uint_as_float(words[index]);
    } else {
      const float2 pair = upcast_pair<kType>(words[index / 2]);
      return index % 2 ? pair.y : pair.x;
    }
  }
};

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
