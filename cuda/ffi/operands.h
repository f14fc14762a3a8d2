// Reading a GEMM's operands, and an activation, from a call.
#pragma once

#include <string>

#include "ffi/call.h"
#include "gemm/problem.h"

namespace sgmm {

// The layout that calls name "K_MAJOR", "MN_MAJOR" or "TILED".
Layout layout_named(std::string_view name);

// Reads the buffer named `side` and its block scales. If `halves` splits this operand, the buffer
// is its first half, and the result describes the whole.
Operand read_operand(const Call& call, const std::string& side, Halves halves = Halves::kNone);

// Reads a buffer of shape [groups or 1, rows or 1], which may be null.
GroupVector read_group_vector(const Buffer* buffer, int groups, int rows);

// The activation that a call's attributes describe.
Activation read_activation(const Call& call);

}  // namespace sgmm
