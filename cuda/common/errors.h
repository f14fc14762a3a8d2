// Host code throws; the FFI handlers turn what it throws into XLA errors.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace sgmm {

inline void require(bool condition, const char* expectation) {
  if (!condition) throw std::invalid_argument(expectation);
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
  }
}

}  // namespace sgmm
