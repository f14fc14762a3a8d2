// Tensor maps, the descriptors that TMA copies by.
#pragma once

#include <cuda.h>

#include <array>

#include "common/formats.h"

namespace sgmm::sm90 {

// Describes a 3-D array, which TMA then copies in boxes of `box_rows` rows of `box_bytes`. In
// shared memory, a box has the swizzle of its width: 64 or 128 bytes. Sizes and strides count
// elements, the innermost axis first. For 4-bit formats, the map's innermost coordinate counts
// bytes. `l2_promotion` is how much L2 reads from memory at a time.
CUtensorMap make_tensor_map(
    const void* data, DType dtype, std::array<int64_t, 3> sizes, std::array<int64_t, 2> strides,
    int box_bytes, int box_rows,
    CUtensorMapL2promotion l2_promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B);

}  // namespace sgmm::sm90
