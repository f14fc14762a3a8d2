// Launching kernels on the current device.
#pragma once

#include <cuda_runtime.h>

#include "common/errors.h"

namespace sgmm {

inline int current_device() {
  int device;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute, int device = current_device()) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

// 90 for compute capability 9.0.
inline int capability_of(int device) {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor, device) +
         device_attribute(cudaDevAttrComputeCapabilityMinor, device);
}

// From compute capability 9.0 on, a kernel can start before the previous one has ended. It must
// then call `wait_for_previous_kernel` itself.
enum class Start { kInOrder, kEarly };

template <Start kStart = Start::kInOrder, class... Params, class... Args>
void launch(void (*kernel)(Params...), int64_t blocks, int threads, int shared_bytes,
            cudaStream_t stream, const Args&... args) {
  require(blocks < (int64_t{1} << 31), "the call needs more than 2^31 thread blocks");
  if (shared_bytes > 0) {
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserving shared memory");
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), size_t(shared_bytes),
                                  stream,       &early,        kStart == Start::kEarly};
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...), "a kernel launch");
}

}  // namespace sgmm
