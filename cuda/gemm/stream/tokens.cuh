// A streaming CTA's tokens: from memory to shared memory, and on to mma.sync's B.
//
// Either they are resident: the CTA converts all of K once for all its tiles. Or they need no
// conversion, or have had it, and flow through stages beside the weights.
#pragma once

#include "gemm/stream/weights.cuh"

namespace sgmm::stream {

// A line is one step of one token. Lanes read whole eights of lines, and those past a run's last
// token only reach results that are dropped. So a stage has whole eights, and these follow the
// resident lines.
constexpr int kSpareLines = 7;

template <class Format>
class TokenFeed {
  static constexpr int kLineBytes = 2 * Format::kStageK, kChunks = kLineBytes / 16;
  static constexpr int kUnitBytes = Format::kQuantized ? sizeof(Units) : 0;
  static constexpr int kLinesOfPass = kThreads / kChunks;
  static constexpr int kCopiers = kThreads / kLongestRun;  // of a token that flows through stages

 public:
  // The lines of one step, as a lane reads them.
  struct Lines {
    const uint8_t* elements[2];  // of the even and of the odd slices
    const Units* units;

    // Its four pairs of a slice, for the eight tokens from 8 * `eight` on.
    __device__ uint4 read(int eight, int slice) const {
      return *reinterpret_cast<const uint4*>(elements[slice % 2] + 8 * eight * kLineBytes +
                                             slice / 2 * 128);
    }

    // The power of two of one of the two tokens whose results it holds.
    __device__ float unit(int eight, int token, int block) const {
      return block ? units[8 * eight + token].y : units[8 * eight + token].x;
    }
  };

  // How many lines fit in a buffer, where their units follow them.
  static int lines_in(int bytes) { return bytes / (kLineBytes + kUnitBytes); }

  __device__ TokenFeed(const StreamedGemm& gemm, const Runs& runs, int count, uint8_t* buffer,
                       int lines)
      : gemm_(gemm),
        runs_(runs),
        count_(count),
        buffer_(buffer),
        units_(reinterpret_cast<Units*>(buffer + lines * kLineBytes)),
        row_(runs.token_row(min(int(threadIdx.x / kCopiers), count - 1))) {
    const int token = min(lane_index() / 4, count - 1);
    read_offset_ = token * kLineBytes + offset_of(token, lane_index() % 4);
  }

  // Starts to fill the buffer with all steps of 16-bit tokens.
  __device__ void fetch_resident(int steps) const {
    const Operand& a = gemm_.a;
    for_each_line(steps, [&](uint4* chunk, int, int step, int token, bool present) {
      const int k = step * Format::kStageK + 8 * own_chunk();
      if (!present) return;
      cp_async_16(chunk,
                  static_cast<const uint16_t*>(a.data) + int64_t{runs_.token_row(token)} * a.k + k,
                  k < a.k);
    });
  }

  // Once this thread's copies have landed.
  __device__ void convert_resident(int steps) const {
    for_each_line(steps, [&](uint4* stored, int line, int, int, bool present) {
      uint4 chunk = present ? *stored : uint4{};
      const float unit = convert_chunk<Format::kPacked, DType::kBF16, DType::kF16>(
          chunk, gemm_.a.dtype, gemm_.token_block);
      if (!present) return;
      *stored = chunk;
      if (own_chunk() % kChunksOfBlock) return;
      (own_chunk() ? units_[line].y : units_[line].x) = unit * Format::kShortfall;
    });
  }

  // Each call takes the next step to the lines from `first_line` on, and starts over after the
  // last.
  __device__ void fetch(int first_line, int steps) {
    const unsigned token = threadIdx.x / kCopiers, first = threadIdx.x % kCopiers;
    if (token < count_) {
      const ConvertedTokens converted(gemm_, Format::kStageK);
      const unsigned line = row_ * steps + step_;
      const int k = step_ * Format::kStageK + 8 * first;
      const uint4* source = Format::kQuantized ? converted.chunks + uint64_t{line} * kChunks + first
                                               : static_cast<const uint4*>(gemm_.a.data) +
                                                     (uint64_t{row_} * unsigned(gemm_.a.k) + k) / 8;
      uint8_t* target = buffer_ + (first_line + token) * kLineBytes + offset_of(token, first);
#pragma unroll
      for (int skipped = 0; skipped < kChunks; skipped += kCopiers) {
        cp_async_16(target + 16 * skipped, source + skipped,
                    Format::kQuantized || k + 8 * skipped < gemm_.a.k);
      }
      if (Format::kQuantized && first == 0) {
        cp_async<sizeof(Units)>(units_ + first_line + token, converted.units + line);
      }
    }
    step_ = step_ + 1 == steps ? 0 : step_ + 1;
  }

  __device__ Lines lines(int first) const {
    const uint8_t* start = buffer_ + first * kLineBytes;
    return {{start + read_offset_, start + (read_offset_ ^ 64)},
            units_ + first + lane_index() % 4 * 2};
  }

 private:
  __device__ static int own_chunk() { return threadIdx.x % kChunks; }

  // Odd tokens swap two slices, so that a read fills all banks. cp.async takes several times as
  // long if a swizzle parts the halves of a sector, or if lines are not aligned.
  __device__ static int offset_of(unsigned token, unsigned chunk) {
    return 16 * (chunk ^ token % 2 * 4);
  }

  // Calls `use(chunk, line, step, token, present)`, equally often in all lanes of a warp.
  template <class Use>
  __device__ void for_each_line(int steps, Use use) const {
    const int lines = steps * count_, own_line = threadIdx.x / kChunks;
    const float inverse = __fdividef(1.f, count_);
#pragma unroll 1
    for (int skipped = 0, end = lines - uniform(own_line); skipped < end; skipped += kLinesOfPass) {
      const int line = own_line + skipped, step = (line + 0.5f) * inverse;
      const int token = line - step * count_;
      use(reinterpret_cast<uint4*>(buffer_ + line * kLineBytes + offset_of(token, own_chunk())),
          line, step, token, line < lines);
    }
  }

  const StreamedGemm& gemm_;
  const Runs& runs_;
  int count_;
  uint8_t* buffer_;
  Units* units_;
  unsigned row_;
  int read_offset_, step_ = 0;
};

}  // namespace sgmm::stream
