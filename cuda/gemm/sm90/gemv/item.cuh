// A GEMV warp's item of work: one step of eight rows of weights. The warp itself copies it to
// shared memory, so no warp waits for another.
//
// A lane's part is four chunks of 16 bytes, each of which lies in one block of scales. Lane 8r + c
// has chunk c of both 128-byte lines, in rows r and r + 4. An mma.sync adds up the products of four
// lanes, whose scales differ. But one vector leaves seven columns of B free. So each chunk of the
// vector gets a column of its own, which is zero elsewhere, and a lane receives the sums of exactly
// its own chunks:
//   column of B   0  1  2  3  4  5  6  7
//   chunk         0  4  1  5  2  6  3  7
#pragma once

#include "common/warp.cuh"
#include "gemm/sm80/mma.cuh"
#include "gemm/sm90/gemv/gemv.h"
#include "gemm/stream/weight_format.cuh"

namespace sgmm::sm90::gemv {

constexpr int kStripRows = 8, kLineBytes = stream::kRowBytes, kLines = kStepBytes / kLineBytes;

// 64 elements of a vector, in the format of stream/token_format.cuh. The scale and its padding also
// keep the lanes' reads in different banks.
struct Segment {
  uint4 eights[8];
  float scale;
};

// Where eight consecutive rows of one expert's weights start. It is null for a choice of no expert.
struct alignas(16) Strip {
  const uint8_t *elements, *scales;
};

// How a matrix of weights and its scales lie in memory.
struct Pitches {
  unsigned elements, scales;  // the bytes of a row; `scales` is 0 if there are none
  unsigned step_scales;       // the bytes of a row's scales in one step
  int block_rows_log2;

  // How far into a word the scales of this lane's rows start.
  __device__ unsigned misalignment() const { return lane_index() / 8u * scales % 4; }
};

// An item in shared memory.
struct Slot {
  uint4 chunks[kLines][2][32];
  uint32_t scales[kStripRows][kStepScaleWords];

  // Starts to copy a step of a strip. Elements and scales past a row's end become zeros.
  __device__ void fetch(const Strip& strip, unsigned step, const Pitches& pitches) {
    const unsigned lane = lane_index(), byte = step * kStepBytes + lane % 8 * 16;
    const int scale_byte = step * pitches.step_scales + lane % 8 * 4 - pitches.misalignment();
    const int scale_bytes = min(max(int(pitches.scales) - scale_byte, 0), 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned row = lane / 8 + 4 * half;
      const uint8_t* source = strip.elements + (row * pitches.elements + byte);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        cp_async_16(&chunks[line][half][lane], source + line * kLineBytes,
                    byte + line * kLineBytes < pitches.elements);
      }
      const unsigned scale_row = row >> pitches.block_rows_log2;
      cp_async(&scales[row][lane % 8], strip.scales + (scale_row * pitches.scales + scale_byte),
               scale_bytes);
    }
  }
};

// An item in registers.
template <class Format>
class Item {
  static constexpr int kEightsPerChunk = 16 / bits_of(Format::kElement);

 public:
  // A vector has this many segments in a step.
  static constexpr int kSegments = kLines * kEightsPerChunk;

  __device__ void read(const Slot& slot, const Pitches& pitches) {
    using Word = Format::ScaleWord;
    // Only INT4's blocks vary in length, and only blocks of 128 may have no scales.
    const unsigned step_words = Format::kElement == DType::kS4
                                    ? pitches.step_scales / sizeof(Word)
                                    : kLines * Format::kStageK / std::max(+Format::kScaleK, 32);
    const bool is_scaled = Format::kScaleK < stream::kBlockK || pitches.scales;
    const unsigned lane = lane_index();
    const Word* scales = reinterpret_cast<const Word*>(slot.scales[lane / 8]) +
                         pitches.misalignment() / sizeof(Word) + lane % 8 * step_words / 16;
#pragma unroll
    for (int i = 0; i < 2 * kLines; ++i) {
      const int line = i / 2, half = i % 2;
      const uint32_t word =
          scales[half * sizeof(slot.scales) / 2 / sizeof(Word) + line * step_words / 2];
      chunks_[line][half] = slot.chunks[line][half][lane];
      scales_[line][half] = is_scaled ? stream::convert_scale<Format>(word) : __float_as_uint(1.f);
    }
  }

  // Multiplies by a step of the vector. Lanes 8r and 8r + 4 return the sums of rows r and r + 4.
  // The whole warp must call it.
  __device__ float multiply(const Segment* segments) {
    const unsigned lane = lane_index(), first_eight = lane % 8 * kEightsPerChunk;
    const bool supplies_b = lane / 8 == lane % 4, has_odd_column = lane & 4;
    float sums[2] = {};
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const Segment& segment = segments[line * kEightsPerChunk + first_eight / 8];
      float acc[4] = {};
#pragma unroll
      for (int i = 0; i < kEightsPerChunk; ++i) {
        uint4& b = b_[i % 2];
        if (supplies_b) b = segment.eights[first_eight % 8 + i];
        const uint4 upper = upcast(line, 0, i), lower = upcast(line, 1, i);
        sm80::mma<DType::kF16>(acc, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        sm80::mma<DType::kF16>(acc, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = has_odd_column ? acc[2 * half + 1] : acc[2 * half];
        const float scale = Format::kScalePairs ? 1.f : __uint_as_float(scales_[line][half]);
        // FP8 products are so large that the weights' scale alone might overflow them.
        sums[half] = Format::kPacked ? fmaf(sum * scale, segment.scale, sums[half])
                                     : fmaf(sum, scale * segment.scale, sums[half]);
      }
    }
    const float kept = has_odd_column ? sums[1] : sums[0];
    const float sent = has_odd_column ? sums[0] : sums[1];
    return sum_in_lanes<4>(kept + __shfl_xor_sync(kWholeWarp, sent, 4));
  }

 private:
  // Elements 8i to 8i + 7 of a chunk, in float16.
  __device__ uint4 upcast(int line, int half, int i) const {
    const uint4 chunk = chunks_[line][half];
    const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    if constexpr (Format::kPacked) {
      const uint4 pairs = stream::unpack<Format::kElement>(words[i]);
      if constexpr (Format::kScalePairs) {
        return stream::scale_elements(pairs, scales_[line][half], i >= 2);
      }
      return pairs;
    } else {
      const auto pair = [&](int j) {
        return fp8_pair_to_f16<Format::kElement>(words[2 * i + j / 2] >> j % 2 * 16);
      };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  uint4 chunks_[kLines][2];
  uint32_t scales_[kLines][2];
  uint4 b_[2] = {};  // B's fragments, which stay zero in the lanes that supply none
};

}  // namespace sgmm::sm90::gemv
