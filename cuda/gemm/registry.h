// The GEMM kernels, and the one function that chooses among them.
#pragma once

#include <span>
#include <string_view>

#include "common/launch.h"
#include "gemm/problem.h"

namespace sgmm {

// `accepts` and `scratch_words` read only formats, layouts and sizes, so they need no GPU.
struct Kernel {
  std::string_view name;
  Target target;
  bool (*accepts)(const Gemm&);
  int64_t (*scratch_words)(const Gemm&);
  void (*launch)(const Gemm&, cudaStream_t);
};

// Up to this many rows a group, on average, a call is little more than a stream of weights.
constexpr int kDecodeRows = 32;

// In order of preference.
std::span<const Kernel> registered_gemms();

// The first kernel that runs on a GPU of `capability` and accepts `gemm`, or null. A `name` leaves
// only that kernel to choose. A call that was planned for another GPU may have too little scratch
// for some.
const Kernel* select_kernel(const Gemm& gemm, int capability, std::string_view name = {},
                            int64_t scratch_words = INT64_MAX);

}  // namespace sgmm
