// Reading a GEMM's operands, and an activation, from a call.
#pragma once

#include <string>

#include "ffi/call.h"
#include "gemm/problem.h"

namespace sgmm {

// The layout that calls name "K_LAST", "K_FIRST" or "TILED".
Layout layout_named(std::string_view name);

// The buffer `side` with its block scales. If `halves` says so, it is the first half of the
// operand.
Operand read_operand(const Call& call, const std::string& side, Halves halves = Halves::kNone);

// A buffer [groups or 1, rows or 1], which may be null.
GroupVector read_group_vector(const Buffer* buffer, int groups, int rows);

// The activation that a call's attributes describe.
Activation read_activation(const Call& call);

}  // namespace sgmm
