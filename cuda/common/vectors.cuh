// Vectors of one, two and eight unquantized values, laid out in registers as they are in memory.
#pragma once

#include "common/casts.cuh"
#include "common/warp.cuh"

namespace sgmm {

template <DType kType>
struct Vec1 {
  Unsigned<bits_of(kType)> bits;

  __device__ static Vec1 round(const float (&values)[1]) {
    if constexpr (kType == DType::kF32) {
      return {__float_as_uint(values[0])};
    } else {
      return {uint16_t(downcast_pair<kType>(values[0], 0.f))};
    }
  }
  __device__ float operator[](int) const { return number_from_bits<kType>(bits); }
};

// Two 16-bit values share a register, so most instructions handle both at once.
template <DType kType>
struct Vec2 {
  uint32_t bits;

  __device__ static Vec2 round(const float (&values)[2]) {
    return {downcast_pair<kType>(values[0], values[1])};
  }
  __device__ float2 values() const { return upcast_pair<kType>(bits); }
  __device__ float operator[](int index) const { return index ? values().y : values().x; }
  __device__ Vec2 shuffle_xor(int mask) const { return {__shfl_xor_sync(kWholeWarp, bits, mask)}; }
  __device__ float amax() const { return max_nan(fabsf(values().x), fabsf(values().y)); }

  // Takes the larger magnitude of each element, with an arbitrary sign. It keeps a NaN.
  __device__ Vec2 larger_magnitudes(Vec2 other) const {
    Vec2 result;
#if __CUDA_ARCH__ >= 860
    if constexpr (kType == DType::kBF16) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;"
          : "=r"(result.bits)
          : "r"(bits), "r"(other.bits));
    } else {
      asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result.bits) : "r"(bits), "r"(other.bits));
    }
#else
    result.bits = __vmaxu2(bits & 0x7fff7fffu, other.bits & 0x7fff7fffu);
#endif
    return result;
  }
};

template <>
struct Vec2<DType::kF32> {
  float2 pair;

  __device__ static Vec2 round(const float (&values)[2]) { return {{values[0], values[1]}}; }
  __device__ float2 values() const { return pair; }
  __device__ float operator[](int index) const { return index ? pair.y : pair.x; }
  __device__ float amax() const { return max_nan(fabsf(pair.x), fabsf(pair.y)); }

  __device__ Vec2 shuffle_xor(int mask) const {
    return {{__shfl_xor_sync(kWholeWarp, pair.x, mask), __shfl_xor_sync(kWholeWarp, pair.y, mask)}};
  }

  __device__ Vec2 larger_magnitudes(Vec2 other) const {
    return {
        {max_nan(fabsf(pair.x), fabsf(other.pair.x)), max_nan(fabsf(pair.y), fabsf(other.pair.y))}};
  }
};

// The larger magnitudes among each `kLanes` neighbouring lanes. The whole warp must call it.
template <int kLanes, DType kType>
__device__ Vec2<kType> largest_in_lanes(Vec2<kType> own) {
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2)
    own = own.larger_magnitudes(own.shuffle_xor(lanes));
  return own;
}

// Eight values are one 16-byte chunk, or two in float32. `load` and `store` take the index of the
// first value, which is a multiple of 8.
template <DType kType>
struct Vec8 {
  static constexpr int kChunks = bits_of(kType) / 16;
  uint4 chunks[kChunks];

  __device__ static Vec8 load(const void* array, int64_t index) {
    const uint4* source = static_cast<const uint4*>(array) + (index >> 3) * kChunks;
    Vec8 vec;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) vec.chunks[i] = __ldg(source + i);
    return vec;
  }

  __device__ void store(void* array, int64_t index) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      static_cast<uint4*>(array)[(index >> 3) * kChunks + i] = chunks[i];
    }
  }

  __device__ static Vec8 round(const float (&values)[8]) {
    uint32_t words[4 * kChunks];
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      if constexpr (kType == DType::kF32) {
        words[i] = __float_as_uint(values[i]);
      } else {
        words[i] = downcast_pair<kType>(values[2 * i], values[2 * i + 1]);
      }
    }
    Vec8 vec;
    memcpy(vec.chunks, words, sizeof(words));
    return vec;
  }

  __device__ Vec2<kType> pair_at(int index) const {
    Vec2<kType> pairs[4];
    memcpy(pairs, chunks, sizeof(pairs));
    return pairs[index];
  }

  __device__ float amax() const {
    return pair_at(0)
        .larger_magnitudes(pair_at(1))
        .larger_magnitudes(pair_at(2).larger_magnitudes(pair_at(3)))
        .amax();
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

}  // namespace sgmm
