// Tensor maps, the descriptors that TMA copies by.
#pragma once

#include <cuda.h>

#include <array>

#include "common/formats.h"

namespace sgmm::sm90 {

// A map with boxes of `box_bytes` x `box_rows`, swizzled over their width. Sizes run from the
// innermost axis out, in elements. Formats below a byte are described, and addressed, in bytes.
// `fetch` is how much L2 reads from memory at a time.
CUtensorMap make_tensor_map(const void* data, DType dtype, std::array<int64_t, 3> sizes,
                            std::array<int64_t, 2> strides, int box_bytes, int box_rows,
                            CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B);

}  // namespace sgmm::sm90
