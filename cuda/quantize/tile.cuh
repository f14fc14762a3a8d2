// A 128 x 128 tile in shared memory, which a CTA reads rowwise or columnwise.
#pragma once

#include "common/groups.cuh"
#include "common/vectors.cuh"
#include "quantize/quantize.h"

namespace sgmm {

constexpr int kQuantizeThreads = 256;

// A fragment is the 16 neighbouring values that one thread quantizes at a time. Eight neighbouring
// lanes hold the fragments of one row.
constexpr int kFragmentSize = 16, kFragmentsPerRow = kTile / kFragmentSize;
constexpr int kRowsAtOnce = kQuantizeThreads / kFragmentsPerRow;
using Fragment = float[kFragmentSize];

// The rows and columns of the input that a tile holds. The rest of the tile is zero.
struct Window {
  int64_t row;
  int rows, col, cols;
};

// To fill a tile, each thread writes eight columns from `fill_col()` on, in row `fill_row()` and in
// every 16th row after it.
constexpr int kFillRows = kQuantizeThreads / (kTile / 8);
__device__ inline int fill_row() { return threadIdx.x / (kTile / 8); }
__device__ inline int fill_col() { return threadIdx.x % (kTile / 8) * 8; }

template <DType kType>
class SharedTile {
  static constexpr int kChunks = Vec8<kType>::kChunks, kPerChunk = 8 / kChunks;

 public:
  __device__ void put(unsigned row, unsigned col, const Vec8<kType>& vec) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks_[row][swizzle(row, col / kPerChunk + i)] = vec.chunks[i];
    }
  }

  __device__ Vec8<kType> get(unsigned row, unsigned col) const {
    Vec8<kType> vec;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      vec.chunks[i] = chunks_[row][swizzle(row, col / kPerChunk + i)];
    }
    return vec;
  }

  __device__ uint4* chunk_at(unsigned row, unsigned col) {
    return &chunks_[row][swizzle(row, col / kPerChunk)];
  }

  // Reads the four values from `col` on, which is a multiple of four.
  __device__ void get_four(unsigned row, unsigned col, Vec2<kType>& low, Vec2<kType>& high) const {
    struct alignas(2 * sizeof(low)) Four {
      Vec2<kType> low, high;
    };
    const Four four = reinterpret_cast<const Four*>(
        &chunks_[row][swizzle(row, col / kPerChunk)])[col % kPerChunk / 4];
    low = four.low, high = four.high;
  }

  // Calls `use(row, fragment, values)` for each of this thread's fragments. All lanes of a warp do
  // so together, so `use` may shuffle. Columnwise, `row` is a column of the tile.
  template <class Use>
  __device__ void for_each_fragment(Axis axis, Use use) const {
    const unsigned fragment = threadIdx.x % kFragmentsPerRow;
#pragma unroll 1
    for (unsigned first = 0; first < kTile; first += kRowsAtOnce) {
      const unsigned row = first + threadIdx.x / kFragmentsPerRow;
      Fragment values;
      if (axis == kRowwise) {
        const Vec8<kType> halves[] = {get(row, kFragmentSize * fragment),
                                      get(row, kFragmentSize * fragment + 8)};
#pragma unroll
        for (int i = 0; i < kFragmentSize; ++i) values[i] = halves[i / 8][i % 8];
      } else {
        const uint4* column =
            &chunks_[kFragmentSize * fragment][swizzle(kFragmentSize * fragment, row / kPerChunk)];
#pragma unroll
        for (int i = 0; i < kFragmentSize; ++i) {
          values[i] = element(column[i * kTile / kPerChunk], row % kPerChunk);
        }
      }
      use(int(row), int(fragment), values);
    }
  }

 private:
  // The position of a 16-byte chunk in its row. The swizzle puts the eight fragments of a row, and
  // those of a column, in different banks.
  __device__ static unsigned swizzle(unsigned row, unsigned chunk) {
    return chunk ^ chunk / 8 ^ row / kFragmentSize;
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
