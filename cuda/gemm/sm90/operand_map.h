// The TMA tensor map of a contiguous GEMM operand, whatever its layout.
#pragma once

#include "gemm/problem.h"
#include "pipeline/tensor_map.h"

namespace sgmm::sm90 {

inline CUtensorMap map_operand(const Operand& operand, int box_bytes, int box_lines,
                               CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  int64_t width = operand.depth, lines = operand.rows;
  if (operand.layout == Layout::kKFirst) std::swap(width, lines);
  return map_boxes(operand.data, operand.dtype, {width, lines, operand.members},
                   {width, width * lines}, box_bytes, box_lines, fetch);
}

}  // namespace sgmm::sm90
