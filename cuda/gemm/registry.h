// The GEMM kernels, and the one function that chooses among them.
#pragma once

#include <span>
#include <string_view>

#include "common/launch.h"
#include "gemm/problem.h"

namespace sgmm {

// From this many rows a group, on average, Hopper converts MXFP4 weights to FP8 in shared memory.
constexpr int kConvertingRows = 128;
// The same for converting to bfloat16. Below it, upcasting in registers is faster.
constexpr int kUpcastingRows = 150;

// What a kernel reads besides two ordinary operands. No other kernel is asked about such a GEMM.
enum Reads { kNothingElse = 0, kLowRank = 1, kTransposedWeights = 2 };

// `accepts` and `scratch_words` read only formats, layouts and sizes, so they need no GPU.
struct Kernel {
  std::string_view name;
  Target target;
  bool (*accepts)(const Gemm&);
  int64_t (*scratch_words)(const Gemm&);
  void (*launch)(const Gemm&, cudaStream_t);
  int reads = kNothingElse;
};

// All kernels, in order of preference.
std::span<const Kernel> registered_gemms();

// Returns the first kernel that runs on a GPU of `capability` and accepts `gemm`, or null. If
// `name` is given, only that kernel is tried. Kernels that need more than `scratch_words` are
// skipped, which matters when the call was planned for another GPU.
const Kernel* select_kernel(const Gemm& gemm, int capability, std::string_view name = {},
                            int64_t scratch_words = INT64_MAX);

}  // namespace sgmm
