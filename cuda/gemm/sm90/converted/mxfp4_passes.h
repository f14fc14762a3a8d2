// How MXFP4 weights become E4M3 exactly, so that the FP8 tensor cores can multiply them.
//
// An E2M1 value times 2^shift is an E4M3 value for each of the 15 shifts from -8 to 6. So blocks
// whose scales lie within 15 binades of each other can share one float32 scale, with the rest of
// their own scales folded into their elements. A panel, the 256 columns of one group that a cluster
// multiplies, nearly always needs just one such range. If it needs more, the cluster makes a pass
// over K for each, in which the blocks of the other ranges are zeros. With a largest scale byte of
// 130:
//   pass    0           1           2          ...   17
//   bytes   130 to 116  115 to 101  100 to 86        255, which is NaN
// Pass 0 is always made, and another only for a nonzero block in its range or for a NaN scale.
// survey.cuh finds the passes before the GEMM starts.
#pragma once

#include "gemm/sm90/prepare.h"

namespace sgmm::sm90 {

constexpr int kPanelCols = 256, kBinadesPerPass = 15, kLargestShift = 6;
constexpr int kNanScale = 255, kNanPass = 17;

// The passes of one panel.
struct Passes {
  uint32_t largest_scale : 8;
  uint32_t mask : 24;  // bit p says whether pass p is made

  // The largest scale byte of a pass.
  __host__ __device__ int top_of(int pass) const {
    return pass == kNanPass ? kNanScale : largest_scale - kBinadesPerPass * pass;
  }
};

// With a gated activation, each half of the columns is cut into panels on its own.
__host__ __device__ inline int panels_per_half(const Gemm& gemm) {
  return ceil_div(gemm.tiled_cols(), kPanelCols);
}

__host__ __device__ inline int panels_per_group(const Gemm& gemm) {
  return panels_per_half(gemm) * (gemm.hidden.activation.gated ? 2 : 1);
}

// The scratch of `step_scale_words`, and after it the `Passes` of each panel.
inline int64_t mxfp4_scratch_words(const Gemm& gemm) {
  return step_scale_words(gemm) + int64_t{gemm.b.batch} * panels_per_group(gemm);
}

// `prepare_gemm` fills those in.
inline Passes* passes_in_scratch(const Gemm& gemm) {
  return reinterpret_cast<Passes*>(gemm.scratch + step_scale_words(gemm));
}

}  // namespace sgmm::sm90
