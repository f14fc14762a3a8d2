// Unquantized values two and eight at a time, as they lie in registers and in memory.
#pragma once

#include "common/casts.cuh"
#include "common/warp.cuh"

namespace sgmm {

// One value.
template <DType kType>
struct One {
  Unsigned<bits_of(kType)> bits;

  __device__ static One round(const float (&values)[1]) {
    if constexpr (kType == DType::kF32) {
      return {__float_as_uint(values[0])};
    } else {
      return {uint16_t(downcast_pair<kType>(values[0], 0.f))};
    }
  }
  __device__ float operator[](int) const { return number_from_bits<kType>(bits); }
};

// Two values. 16-bit ones share a register, and most instructions.
template <DType kType>
struct Two {
  uint32_t bits;

  __device__ static Two round(const float (&values)[2]) {
    return {downcast_pair<kType>(values[0], values[1])};
  }
  __device__ float2 values() const { return upcast_pair<kType>(bits); }
  __device__ float operator[](int index) const { return index ? values().y : values().x; }
  __device__ Two of_lane_xor(int mask) const { return {__shfl_xor_sync(kWholeWarp, bits, mask)}; }
  __device__ float amax() const { return larger(fabsf(values().x), fabsf(values().y)); }

  // Place by place, with arbitrary signs. It keeps a NaN.
  __device__ Two larger_magnitudes(Two other) const {
    Two result;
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
struct Two<DType::kF32> {
  float2 pair;

  __device__ static Two round(const float (&values)[2]) { return {{values[0], values[1]}}; }
  __device__ float2 values() const { return pair; }
  __device__ float operator[](int index) const { return index ? pair.y : pair.x; }
  __device__ float amax() const { return larger(fabsf(pair.x), fabsf(pair.y)); }

  __device__ Two of_lane_xor(int mask) const {
    return {{__shfl_xor_sync(kWholeWarp, pair.x, mask), __shfl_xor_sync(kWholeWarp, pair.y, mask)}};
  }

  __device__ Two larger_magnitudes(Two other) const {
    return {
        {larger(fabsf(pair.x), fabsf(other.pair.x)), larger(fabsf(pair.y), fabsf(other.pair.y))}};
  }
};

// The larger magnitudes among each `kLanes` neighbouring lanes. The whole warp must call it.
template <int kLanes, DType kType>
__device__ Two<kType> largest_in_lanes(Two<kType> own) {
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2)
    own = own.larger_magnitudes(own.of_lane_xor(lanes));
  return own;
}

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

  __device__ Two<kType> two(int index) const {
    Two<kType> pairs[4];
    memcpy(pairs, chunks, sizeof(pairs));
    return pairs[index];
  }

  __device__ float amax() const {
    return two(0)
        .larger_magnitudes(two(1))
        .larger_magnitudes(two(2).larger_magnitudes(two(3)))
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
