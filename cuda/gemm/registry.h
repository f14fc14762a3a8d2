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
  bool tuned;  // false if converting the operands for another kernel is the faster way
  bool (*accepts)(const Gemm&);
  int64_t (*scratch_words)(const Gemm&);
  void (*launch)(const Gemm&, cudaStream_t);
};

// In order of preference.
std::span<const Kernel> registered_gemms();

// The first kernel that runs on a GPU of `capability` and accepts `gemm`, or null. A `name` leaves
// only that kernel to choose.
const Kernel* select_kernel(const Gemm& gemm, int capability, std::string_view name = {});

}  // namespace sgmm
