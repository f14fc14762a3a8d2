// A whole layer on very few choices, as two matrix-vector products (GEMVs). The first activates,
// and the second combines. Each choice reads its expert's weights for itself, so nothing is sorted.
#pragma once

#include "gemm/stream/stream.h"
#include "routing/routing.h"

namespace sgmm::sm90 {
namespace gemv {

// A step of K covers this much of each row of weights, and at most so many words of its scales.
constexpr int kStepBytes = 256, kStepScaleWords = 8;
// A CTA has shared memory for this many vectors, and for this many of their elements in all. Each
// vector is padded to whole steps.
constexpr int kMostVectors = 32, kMostVectorElements = 14336;

inline int steps_of(const Operand& b) { return ceil_div(bytes_of(b.dtype, b.k), kStepBytes); }
inline int step_k_of(const Operand& b) { return 8 * kStepBytes / bits_of(b.dtype); }

// Scales are copied in aligned words. Rows that start inside a word need room for one more, and
// must each have scales of their own, so that every eighth one is aligned.
inline bool has_room_for_scales(const Operand& b) {
  const BlockScales& scales = b.scales;
  if (!scales.present()) return true;
  const int words = bytes_of(scales.dtype, step_k_of(b) / scales.block_k) / 4;
  if (bytes_of(scales.dtype, scales.cols) % 4 == 0) return words <= kStepScaleWords;
  return words < kStepScaleWords && scales.block_rows == 1;
}

}  // namespace gemv

// Whether it takes these weights, which the streaming GEMM must take too, if a row of its result
// adds up the products of this many vectors.
inline bool gemv_takes(const Operand& b, int vectors) {
  using namespace gemv;
  return bits_of(b.dtype) <= 8 && has_room_for_scales(b) && vectors <= kMostVectors &&
         int64_t{vectors} * steps_of(b) * step_k_of(b) <= kMostVectorElements;
}

// Computes what two streaming GEMMs and `combination` would, but needs no `down.out`. It is null in
// a build without Hopper's kernels.
[[gnu::weak]] void launch_gemv_layer(const StreamedGemm& up, const StreamedGemm& down,
                                     const Combination& combination, cudaStream_t stream);

}  // namespace sgmm::sm90
