// Descriptors for the bulk tensor copy engine.
#pragma once

#include <cuda.h>

#include <array>

#include "common/formats.h"

namespace sgmm::sm90 {

// Boxes of `box_bytes` x `box_lines`, swizzled over their width. Sizes run from the innermost axis
// out, in elements. FP4 is described, and addressed, in bytes. `fetch` is how much L2 reads
// from memory at a time.
CUtensorMap map_boxes(const void* data, DType dtype, std::array<int64_t, 3> sizes,
                      std::array<int64_t, 2> strides, int box_bytes, int box_lines,
                      CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B);

}  // namespace sgmm::sm90
