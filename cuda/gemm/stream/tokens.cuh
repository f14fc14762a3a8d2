// A streaming CTA's tokens: from memory to shared memory, and from there to mma.sync's B fragments.
//
// Each row of the buffer in shared memory holds one step of one token. It is used in one of two
// ways:
//   resident    Row `step * count + token`. The CTA loads and converts all of K once, and keeps it
//               for all its weight tiles.
//   pipelined   Row `stage * tile height + token`. Tokens that need no conversion, or that
//               convert_tokens.cu has converted, flow through stages beside the weights.
#pragma once

#include "gemm/stream/weights.cuh"

namespace sgmm::stream {

// An mma.sync takes eight tokens, so a warp may read up to seven rows past the last token. Those
// only affect results that are dropped, but must lie inside the buffer. So a stage has a multiple
// of eight rows, and this many spare rows follow the resident ones.
constexpr int kSpareRows = 7;

template <class Format>
class TokenLoader {
  static constexpr int kSmemRowBytes = 2 * Format::kStageK, kChunks = kSmemRowBytes / 16;
  static constexpr int kScaleBytes = Format::kQuantized ? sizeof(TokenScales) : 0;
  static constexpr int kRowsPerPass = kThreads / kChunks;
  static constexpr int kThreadsPerToken = kThreads / kMaxTileHeight;

 public:
  // This lane's addresses in the rows of one step.
  struct StepView {
    const uint8_t* elements[2];  // of the even and of the odd slices
    const TokenScales* scales;

    // Reads this lane's eight elements of a slice, for the mma.sync of tokens 8n to 8n + 7.
    __device__ uint4 read(int n, int slice) const {
      return *reinterpret_cast<const uint4*>(elements[slice % 2] + 8 * n * kSmemRowBytes +
                                             slice / 2 * 128);
    }

    // The token scale of `token`, which is 0 or 1: a lane holds two tokens' results of each
    // mma.sync.
    __device__ float scale(int n, int token, int block) const {
      return block ? scales[8 * n + token].y : scales[8 * n + token].x;
    }
  };

  // How many rows fit in a buffer, together with their scales, which follow them.
  static int smem_rows_in(int bytes) { return bytes / (kSmemRowBytes + kScaleBytes); }

  __device__ TokenLoader(const StreamedGemm& gemm, const TokenTiles& token_tiles, int count,
                         uint8_t* buffer, int smem_rows)
      : gemm_(gemm),
        token_tiles_(token_tiles),
        count_(count),
        buffer_(buffer),
        scales_(reinterpret_cast<TokenScales*>(buffer + smem_rows * kSmemRowBytes)),
        row_(token_tiles.token_row(min(int(threadIdx.x / kThreadsPerToken), count - 1))) {
    const int token = min(lane_index() / 4, count - 1);
    read_offset_ = token * kSmemRowBytes + offset_of(token, lane_index() % 4);
  }

  // Starts to fill the buffer with all steps of 16-bit tokens.
  __device__ void fetch_resident(int steps) const {
    const Operand& a = gemm_.a;
    for_each_smem_row(steps, [&](uint4* chunk, int, int step, int token, bool present) {
      const int k = step * Format::kStageK + 8 * own_chunk();
      if (!present) return;
      cp_async_16(
          chunk,
          static_cast<const uint16_t*>(a.data) + int64_t{token_tiles_.token_row(token)} * a.k + k,
          k < a.k);
    });
  }

  // Converts the resident tokens in place. This thread's copies must have landed.
  __device__ void convert_resident(int steps) const {
    for_each_smem_row(steps, [&](uint4* stored, int smem_row, int, int, bool present) {
      uint4 chunk = present ? *stored : uint4{};
      const float scale = convert_chunk<Format::kPacked, DType::kBF16, DType::kF16>(
          chunk, gemm_.a.dtype, gemm_.token_block);
      if (!present) return;
      *stored = chunk;
      if (own_chunk() % kChunksPerBlock) return;
      (own_chunk() ? scales_[smem_row].y : scales_[smem_row].x) = scale * Format::kUnpackCorrection;
    });
  }

  // Starts to copy the next step to the rows from `first_smem_row` on. After the last step it
  // starts over, for the next weight tile.
  __device__ void fetch(int first_smem_row, int steps) {
    const unsigned token = threadIdx.x / kThreadsPerToken, first = threadIdx.x % kThreadsPerToken;
    if (token < count_) {
      const ConvertedTokens converted(gemm_, Format::kStageK);
      const unsigned token_step = row_ * steps + step_;
      const int k = step_ * Format::kStageK + 8 * first;
      const uint4* source = Format::kQuantized
                                ? converted.chunks + uint64_t{token_step} * kChunks + first
                                : static_cast<const uint4*>(gemm_.a.data) +
                                      (uint64_t{row_} * unsigned(gemm_.a.k) + k) / 8;
      uint8_t* target =
          buffer_ + (first_smem_row + token) * kSmemRowBytes + offset_of(token, first);
#pragma unroll
      for (int offset = 0; offset < kChunks; offset += kThreadsPerToken) {
        cp_async_16(target + 16 * offset, source + offset,
                    Format::kQuantized || k + 8 * offset < gemm_.a.k);
      }
      if (Format::kQuantized && first == 0) {
        cp_async<sizeof(TokenScales)>(scales_ + first_smem_row + token,
                                      converted.scales + token_step);
      }
    }
    step_ = step_ + 1 == steps ? 0 : step_ + 1;
  }

  __device__ StepView step_at(int first) const {
    const uint8_t* start = buffer_ + first * kSmemRowBytes;
    return {{start + read_offset_, start + (read_offset_ ^ 64)},
            scales_ + first + lane_index() % 4 * 2};
  }

 private:
  __device__ static int own_chunk() { return threadIdx.x % kChunks; }

  // The byte offset of a chunk in its row. Odd tokens swap neighbouring slices, so that a warp's
  // read uses all banks. A finer swizzle, or padded rows, would make cp.async several times slower,
  // since it wants whole, aligned 32-byte sectors.
  __device__ static int offset_of(unsigned token, unsigned chunk) {
    return 16 * (chunk ^ token % 2 * 4);
  }

  // Calls `use(chunk, smem_row, step, token, present)` for this thread's chunk of each resident
  // row. All lanes of a warp make the same number of calls, so `use` may shuffle.
  template <class Use>
  __device__ void for_each_smem_row(int steps, Use use) const {
    const int smem_rows = steps * count_, own_smem_row = threadIdx.x / kChunks;
    const float inverse = __fdividef(1.f, count_);
#pragma unroll 1
    for (int offset = 0, end = smem_rows - warp_uniform(own_smem_row); offset < end;
         offset += kRowsPerPass) {
      const int smem_row = own_smem_row + offset, step = (smem_row + 0.5f) * inverse;
      const int token = smem_row - step * count_;
      use(reinterpret_cast<uint4*>(buffer_ + smem_row * kSmemRowBytes +
                                   offset_of(token, own_chunk())),
          smem_row, step, token, smem_row < smem_rows);
    }
  }

  const StreamedGemm& gemm_;
  const TokenTiles& token_tiles_;
  int count_;
  uint8_t* buffer_;
  TokenScales* scales_;
  unsigned row_;
  int read_offset_, step_ = 0;
};

}  // namespace sgmm::stream
