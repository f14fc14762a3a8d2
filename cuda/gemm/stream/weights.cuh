// A streaming CTA's weights: from memory to a pipeline stage, and from there to mma.sync's A
// fragments. Quantized elements become float16 on the way, exactly.
//
// A weight tile has two halves of 64 rows. With a gated activation these are rows of gate and the
// matching rows of up, and otherwise they are 128 consecutive rows. Each warp takes eight rows of
// each half, which form the 16 rows of its A. A step covers 128 bytes of each row, in slices of 32
// elements. Lane 4g + t takes elements 8t to 8t + 7 of each slice, in row g of both halves.
#pragma once

#include "gemm/stream/token_tiles.cuh"
#include "gemm/stream/weight_format.cuh"
#include "pipeline/cp_async.cuh"
#include "pipeline/ldmatrix.cuh"

namespace sgmm::stream {

constexpr int kHalfRows = 8 * kWarps, kTileRows = 2 * kHalfRows;
constexpr int kWeightBytes = kTileRows * kRowBytes;
constexpr int kSliceK = 32;

struct WeightTile {
  int group, col;

  __host__ __device__ static int cols(const StreamedGemm& gemm) {
    return gemm.activation.gated ? kHalfRows : kTileRows;
  }
  __device__ int first_col(const StreamedGemm& gemm, int half) const {
    return gemm.activation.gated ? col : col + half * kHalfRows;
  }
};

template <class Format>
class WeightLoader {
  // A row of a stage, in 16-byte chunks, is one row of weights, or if they are MN-major one value
  // of K.
  static constexpr int kChunks = (Format::kMnMajor ? 2 * kTileRows : kRowBytes) / 16;
  static constexpr int kPasses = kWeightBytes / 16 / kThreads, kRowsPerPass = kThreads / kChunks;
  // A thread keeps one source address for each half of the tile that it copies from.
  static constexpr int kSources = Format::kMnMajor ? 1 : 2, kPassesPerSource = kPasses / kSources;
  static constexpr int kChunkK = 128 / bits_of(Format::kElement);

 public:
  // The loader goes through the tiles from `first` up to column `end`.
  __device__ WeightLoader(const StreamedGemm& gemm, const WeightTile& first, int end)
      : gemm_(gemm), next_(first), end_(end) {}

  // Starts to copy the next step into `stage`, moving on to the next tile if need be. After the
  // last tile it does nothing.
  __device__ void fetch(uint8_t* stage) {
    if (k_left_ <= 0) {
      if (next_.col >= end_) return;
      start(next_);
      next_.col += WeightTile::cols(gemm_);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int offset = pass * kRowsPerPass;  // the swizzle repeats every 32 rows
      cp_async_16(stage + offset_of(own_smem_row() + offset % 32, own_chunk()) +
                      offset / 32 * 32 * 16 * kChunks,
                  source(pass), is_present(pass));
    }
#pragma unroll
    for (const uint8_t*& first : sources_) {
      first += Format::kMnMajor ? uint64_t{Format::kStageK} * row_pitch_bytes() : kRowBytes;
    }
    k_left_ -= Format::kStageK;
  }

  // Brings this many further steps of the tile into L2.
  __device__ void prefetch(int steps) const {
    const int k = min(steps * Format::kStageK, k_left_);
    if (own_chunk() > 0 || k <= 0) return;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (is_present(pass)) prefetch_to_l2(source(pass), k / kChunkK * 16);
    }
  }

  // Reads this lane's eight elements of one half, for each of `kSlices` slices from `first` on.
  // 4-bit elements come out in the order 0 4 1 5 2 6 3 7.
  template <int kSlices>
  __device__ static void read(uint4 (&pairs)[kSlices], const uint8_t* stage, int half, int first) {
    const int lane = lane_index(), warp = threadIdx.x / 32, rows = 8 * warp;
    if (!Format::kMnMajor) stage += half * kHalfRows * kRowBytes;
    if constexpr (Format::kPacked) {
      const uint4 words = ldmatrix(stage + offset_of(rows + lane % 8, first + lane / 8));
      pairs[0] = unpack<Format::kElement>(words.x);
      pairs[1] = unpack<Format::kElement>(words.y);
      pairs[2] = unpack<Format::kElement>(words.z);
      pairs[3] = unpack<Format::kElement>(words.w);
    }
#pragma unroll
    for (int i = 0; i < (Format::kPacked ? 0 : kSlices); ++i) {
      const int slice = first + i, t = lane % 4;
      if constexpr (Format::kMnMajor) {
        const int k = kSliceK * slice + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
        pairs[i] = ldmatrix<true>(stage + offset_of(k, half * kWarps + warp));
      } else if constexpr (is_fp8(Format::kElement)) {
        const uint2 codes = *reinterpret_cast<const uint2*>(
            stage + offset_of(rows + lane / 4, 2 * slice + t / 2) + t % 2 * 8);
        const auto upcast = [](uint32_t pair) { return fp8_pair_to_f16<Format::kElement>(pair); };
        pairs[i] = {upcast(codes.x), upcast(codes.x >> 16), upcast(codes.y), upcast(codes.y >> 16)};
      } else {
        pairs[i] =
            *reinterpret_cast<const uint4*>(stage + offset_of(rows + lane / 4, 4 * slice + t));
      }
    }
  }

 private:
  __device__ static int own_chunk() { return threadIdx.x % kChunks; }
  __device__ static int own_smem_row() { return threadIdx.x / kChunks; }

  // The byte offset of a chunk in a stage. The swizzle avoids bank conflicts for each of the access
  // patterns in `read`.
  __device__ static int offset_of(unsigned smem_row, unsigned chunk) {
    const unsigned swizzle = Format::kMnMajor
                                 ? smem_row / 8 % 4 * 2 + smem_row % 2
                                 : smem_row % 2 * 4 + (smem_row & 2) + smem_row / 4 % 2;
    return (smem_row * kChunks + (chunk ^ swizzle)) * 16;
  }

  // Points the sources at a new tile. Columns past the result's end are zeros, or in an MN-major
  // tile repeat the last ones.
  __device__ void start(const WeightTile& tile) {
    const unsigned rows_per_matrix = Format::kMnMajor ? gemm_.a.k : gemm_.weights[0].b.rows;
    const uint64_t matrix = uint64_t{unsigned(tile.group)} * rows_per_matrix;
#pragma unroll
    for (int i = 0; i < kSources; ++i) {
      const int half = Format::kMnMajor ? own_chunk() / kWarps : i;
      const WeightColumns& weights = gemm_.weights[half];
      const int col = tile.first_col(gemm_, half) +
                      (Format::kMnMajor ? own_chunk() % kWarps * 8 : own_smem_row());
      const unsigned row = weights.first_row + min(col, gemm_.cols - 1);
      sources_[i] = static_cast<const uint8_t*>(weights.b.data) +
                    (matrix + (Format::kMnMajor ? own_smem_row() : row)) * row_pitch_bytes() +
                    16 * (Format::kMnMajor ? row / 8 : own_chunk());
    }
    cols_left_ = gemm_.cols - tile.col - own_smem_row();
    k_left_ = gemm_.a.k;
  }

  __device__ unsigned row_pitch_bytes() const {
    return Format::kMnMajor ? 2u * gemm_.weights[0].b.rows : unsigned(gemm_.a.k) / kChunkK * 16;
  }

  __device__ const uint8_t* source(int pass) const {
    return sources_[pass / kPassesPerSource] +
           uint64_t{unsigned(pass % kPassesPerSource * kRowsPerPass)} * row_pitch_bytes();
  }

  __device__ bool is_present(int pass) const {
    const int offset = pass * kRowsPerPass;
    if (Format::kMnMajor) return own_smem_row() + offset < k_left_;
    const int col = gemm_.activation.gated ? offset % kHalfRows : offset;
    return own_chunk() * kChunkK < k_left_ && col < cols_left_;
  }

  const StreamedGemm& gemm_;
  WeightTile next_;
  int end_, cols_left_, k_left_ = 0;
  const uint8_t* sources_[kSources];
};

}  // namespace sgmm::stream
