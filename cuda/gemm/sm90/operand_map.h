// The TMA tensor map of a contiguous GEMM operand, whatever its layout.
#pragma once

#include "gemm/problem.h"
#include "pipeline/tensor_map.h"

namespace sgmm::sm90 {

inline CUtensorMap map_operand(const Operand& operand, int box_bytes, int box_rows,
                               CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  int64_t width = operand.k, rows = operand.rows;
  if (operand.layout == Layout::kMnMajor) std::swap(width, rows);
  return make_tensor_map(operand.data, operand.dtype,
                         {width, rows, int64_t{operand.planes} * operand.batch},
                         {width, width * rows}, box_bytes, box_rows, fetch);
}

}  // namespace sgmm::sm90
