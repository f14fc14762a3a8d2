// Reading buffers whose scales lie as common/swizzle.h describes.
#pragma once

#include "ffi/call.h"
#include "gemm/problem.h"
#include "quantize/quantize.h"

namespace sgmm {

// The scales of a GEMM's operand "a" or "b".
BlockScales read_swizzled_scales(const Call& call, const std::string& side, const Operand& operand);

// Reads a quantizer's result along one axis. `job` has its source and its bounds already.
Output read_swizzled_output(const Call& call, const Quantization& job, Axis axis);

}  // namespace sgmm
