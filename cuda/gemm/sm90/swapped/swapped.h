// The GEMM that serves stored weights. It swaps A and B: the weights are a wgmma's 64 rows, which
// come from registers, and the tokens are its N, which is only as wide as the tile's tokens need.
//
// A small kernel first packs the tokens. It can also sort and quantize them, and the GEMM's
// activation can write packed tokens. So a whole layer is pack, up GEMM, down GEMM and combine.
#pragma once

#include "gemm/problem.h"
#include "gemm/sm90/prepare.h"

namespace sgmm::sm90 {

// A step is 128 of K. With FP8 tokens those share a scale.
constexpr int kStepK = 128;

// Sorted tokens as the GEMM reads them: [steps, rows, 128] in E4M3, with scales [steps, rows], or
// [2 * steps, rows, 64] in bfloat16.
//
// Within a step the elements are reordered. Four lanes supply a row of a wgmma's A, and lane c must
// give word c of every 16 bytes. A dot product may take K in any order, so lane c reads its weights
// 32c to 32c + 31 in one load, which share a scale, and the tokens are moved to match. For
// bfloat16, sm90/token_order.cuh has the order. E4M3 moves in words of four:
//   position  0  1   2   3 | 4  5   6   7 | ... | 28  29  30  31
//   word      0  8  16  24 | 1  9  17  25 | ... |  7  15  23  31
struct PackedTokens {
  DType dtype;
  uint32_t* elements;
  float* scales;
  int rows, steps;
  int* finished_steps;  // only for a layer's hidden rows; see handover.cuh

  static constexpr int kBoxWords = 32;  // of a row, which TMA copies at once

  // Where a row's words start in one box. Only a bfloat16 step has two boxes.
  __host__ __device__ uint32_t* box(int index, int row) const {
    return elements + (int64_t{index} * rows + row) * kBoxWords;
  }

  __host__ __device__ float& scale(int step, int row) const {
    return scales[int64_t{step} * rows + row];
  }

  // The scratch that they take, which is a multiple of 16 bytes.
  static int64_t words(DType dtype, int rows, int k) {
    const int each = dtype == DType::kBF16 ? 2 * kBoxWords : kBoxWords + 1;
    return ceil_div(int64_t{rows} * ceil_div(k, kStepK) * each, 4) * 4;
  }

  static PackedTokens in(int* scratch, DType dtype, int rows, int k) {
    PackedTokens tokens{dtype, reinterpret_cast<uint32_t*>(scratch), {}, rows, ceil_div(k, kStepK)};
    if (dtype == DType::kE4M3)
      tokens.scales = reinterpret_cast<float*>(tokens.box(tokens.steps, 0));
    return tokens;
  }
};

// Packs the rows of `a`: E4M3 with 1x128 scales, which may be gathered, or bfloat16, which it
// quantizes if `packed` is E4M3.
struct Packing {
  Operand a;
  Bounds bounds;
  PackedTokens packed;
  int* counters;  // `kCounterWords` tile counters, which it zeroes
  // With these the kernel also sorts, as routing/routing.h describes. `edges` is `bounds.spans`.
  const int* ids;
  int per_token;
  int *row_of_choice, *edges;
  int* finished_steps;  // optional; a counter for each row, which it zeroes
};

// `gemm` has the sizes, the bounds, the result and the activation. With `gemm.paired_cols`, the two
// `weights` are gate's and up's. Otherwise they are the same.
struct SwappedGemm {
  Gemm gemm;
  PackedTokens tokens;
  WeightColumns weights[2];
  PackedTokens hidden;  // if present, it gets the activation in place of `gemm.hidden`
  bool chained;         // whether the previous kernel is such a GEMM, and writes only `tokens`
  int early_tiles;      // how many tiles a CTA may then start while that kernel runs
};

// These are null in a build without Hopper's kernels.
[[gnu::weak]] void launch_packing(const Packing& job, cudaStream_t stream);
[[gnu::weak]] void launch_swapped_mxfp4(const SwappedGemm& job, cudaStream_t stream);
[[gnu::weak]] void launch_swapped_fp8(const SwappedGemm& job, cudaStream_t stream);
[[gnu::weak]] void launch_swapped_upcast(const SwappedGemm& job, cudaStream_t stream);

inline int64_t packed_token_words(const Gemm& gemm) {
  return kCounterWords + PackedTokens::words(gemm.a.dtype, gemm.a.rows, gemm.a.k);
}

}  // namespace sgmm::sm90
