// A streaming CTA's tokens: from memory to shared memory, and on to mma.sync's B.
//
// Either they are resident: the CTA converts all of K once for all its tiles. Or they need no
// conversion, or have had it, and flow through stages beside the weights.
#pragma once

#include "gemm/stream/weights.cuh"

namespace sgmm::stream {

template <class Format>
class TokenFeed {
  static constexpr int kChunks = Format::kStageK / 8, kLinesOfPass = kThreads / kChunks;
  static constexpr int kPasses = ceil_div(Format::kLongestRun, kLinesOfPass);

 public:
  // A line is one step of one token, and then its powers of two.
  static constexpr int kLineBytes = 16 * (kChunks + 1);

  __device__ TokenFeed(const StreamedGemm& gemm, const Runs& runs, int count)
      : gemm_(gemm), runs_(runs), count_(count) {
    const auto line = [&](int token) { return min(token, count - 1) * kLineBytes; };
#pragma unroll
    for (int eight = 0; eight < Format::kLongestRun / 8; ++eight) {
      const int t = lane_index() % 4;
      of_elements_[eight] = line(8 * eight + lane_index() / 4) + 32 * t;
      of_units_[eight][0] = line(8 * eight + 2 * t);
      of_units_[eight][1] = line(8 * eight + 2 * t + 1);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int64_t row = runs.token_row(min(own_line() + pass * kLinesOfPass, count - 1));
      const int64_t row_bytes = Format::kQuantized
                                    ? ceil_div(gemm.a.k, Format::kStageK) * int64_t{kStoredBytes}
                                    : int64_t{2} * gemm.a.k;
      sources_[pass] =
          static_cast<const uint8_t*>(Format::kQuantized ? gemm.scratch : gemm.a.data) +
          row * row_bytes + 16 * own_chunk();
    }
  }

  __device__ int step_bytes() const { return count_ * kLineBytes; }

  // Starts to fill `buffer` with all steps of 16-bit tokens.
  __device__ void fetch_resident(uint8_t* buffer, int steps) const {
    const Operand& a = gemm_.a;
    for_each_line(steps, [&](int line, int step, bool present) {
      const int k = step * Format::kStageK + 8 * own_chunk();
      if (!present) return;
      const int64_t row = runs_.token_row(line - step * count_);
      cp_async_16(buffer + line * kLineBytes + own_offset(),
                  static_cast<const uint16_t*>(a.data) + row * a.k + k, k < a.k);
    });
  }

  // Once this thread's copies have landed.
  __device__ void convert_resident(uint8_t* buffer, int steps) const {
    for_each_line(steps, [&](int line, int, bool present) {
      uint4& stored = *reinterpret_cast<uint4*>(buffer + line * kLineBytes + own_offset());
      uint4 chunk = present ? stored : uint4{};
      const float unit = convert_chunk<Format::kPacked, DType::kBF16, DType::kF16>(
          chunk, gemm_.a.dtype, gemm_.token_block);
      if (!present) return;
      stored = chunk;
      if (own_chunk() % kChunksOfBlock) return;
      float* units = reinterpret_cast<float*>(buffer + line * kLineBytes + 16 * kChunks);
      units[own_chunk() / kChunksOfBlock] = unit * Format::kShortfall;
    });
  }

  // Each call takes the next step, and starts over after the last.
  __device__ void fetch(uint8_t* stage, int steps) {
    const bool is_inside =
        Format::kQuantized || step_ * Format::kStageK + 8 * own_chunk() < gemm_.a.k;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int line = own_line() + pass * kLinesOfPass;
      if (line >= count_) break;
      const uint8_t* source = sources_[pass] + uint64_t{kStoredBytes} * unsigned(step_);
      cp_async_16(stage + line * kLineBytes + own_offset(), source, is_inside);
      if (Format::kQuantized && own_chunk() == 0) {
        cp_async_16(stage + line * kLineBytes + 16 * kChunks, source + 16 * kChunks, true);
      }
    }
    step_ = step_ + 1 == steps ? 0 : step_ + 1;
  }

  // This lane's four pairs of a slice, for the eight tokens from 8 * `eight` on.
  __device__ uint4 read(const uint8_t* step, int eight, int slice) const {
    return *reinterpret_cast<const uint4*>(step + of_elements_[eight] + slice / 2 * 128 +
                                           slice % 2 * 16);
  }

  // The power of two of one of the two tokens whose results this lane holds.
  __device__ float unit(const uint8_t* step, int eight, int token, int block) const {
    const auto* units =
        reinterpret_cast<const float2*>(step + of_units_[eight][token] + 16 * kChunks);
    return block ? units->y : units->x;
  }

 private:
  static constexpr int kStoredBytes = 16 * kChunks + (Format::kQuantized ? kUnitBytes : 0);

  __device__ static int own_chunk() { return threadIdx.x % kChunks; }
  __device__ static int own_line() { return threadIdx.x / kChunks; }

  // Two slices are interleaved, so that `read` fills all banks.
  __device__ static int own_offset() {
    const unsigned chunk = own_chunk();
    return chunk / 8 * 128 + chunk % 4 * 32 + chunk / 4 % 2 * 16;
  }

  // All lanes of a warp make the same number of calls.
  template <class Use>
  __device__ void for_each_line(int steps, Use use) const {
    const int lines = steps * count_;
    const float inverse = __fdividef(1.f, count_);
#pragma unroll 1
    for (int skipped = 0, end = lines - uniform(own_line()); skipped < end;
         skipped += kLinesOfPass) {
      const int line = own_line() + skipped;
      use(line, int((line + 0.5f) * inverse), line < lines);
    }
  }

  const StreamedGemm& gemm_;
  const Runs& runs_;
  int count_, step_ = 0;
  int of_elements_[Format::kLongestRun / 8], of_units_[Format::kLongestRun / 8][2];
  const uint8_t* sources_[kPasses];
};

}  // namespace sgmm::stream
