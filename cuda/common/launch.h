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

// The compute capability as one number: 90 stands for 9.0.
inline int capability_of(int device) {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor, device) +
         device_attribute(cudaDevAttrComputeCapabilityMinor, device);
}

// Which GPUs a kernel serves. FP8 `mma.sync` is an instruction only on 8.9 and 12.x; elsewhere the
// compiler emulates it in float16. sm_90a code runs on compute capability 9.0 alone, and sm_100f
// code on 10.x.
enum class Target { kAnyGpu, kFp8MmaSync, kHopper, kBlackwell };

inline bool runs_on(Target target, int capability) {
  switch (target) {
    case Target::kAnyGpu:
      return capability >= 80;
    case Target::kFp8MmaSync:
      return capability == 89 || capability / 10 == 12;
    case Target::kHopper:
      return capability == 90;
    case Target::kBlackwell:
      return capability / 10 == 10;
  }
  return false;
}

// Adds a kernel to those that `load_kernels` loads.
bool register_kernel(const void* kernel, Target target);

// Loads every kernel that serves the current device, once for each device. Throws if the build has
// no code for one of them.
void load_kernels();

// Whether `load_kernels` succeeds on a device. Throws if its memory is too full to tell.
bool has_code_for(int device);

template <auto kKernel, Target kTarget>
inline const bool kRegistered = register_kernel(reinterpret_cast<const void*>(kKernel), kTarget);

// `kEarly` lets a kernel start before the previous one has ended (see pipeline/pdl.cuh). Such a
// kernel must call `pdl_wait` itself.
enum class Start { kAfterPrevious, kEarly };

// Whether the code that this device has for a kernel was compiled with the PDL instructions.
inline bool has_pdl(const void* kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "cudaFuncGetAttributes");
  return attributes.ptxVersion >= 90;
}

// Past the 48 KiB that any kernel may have, `shared_bytes` sets a limit that all host threads
// share. It must then be the same in each launch of a kernel on a device.
template <auto kKernel, Target kTarget = Target::kAnyGpu,
          Start kStart = kTarget == Target::kHopper ? Start::kEarly : Start::kAfterPrevious,
          class... Args>
void launch(int64_t ctas, int threads, int shared_bytes, cudaStream_t stream, const Args&... args) {
  // Naming the flag registers the kernel when the module is imported.
  require(kRegistered<kKernel, kTarget>, "a kernel was launched before it was registered");
  require(ctas < (int64_t{1} << 31), "the call needs more than 2^31 CTAs");
  if (shared_bytes > 48 << 10) {
    check_cuda(
        cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserving shared memory");
  }
  cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization};
  pdl.val.programmaticStreamSerializationAllowed = 1;
  const bool early = kStart == Start::kEarly && (kTarget == Target::kHopper ||
                                                 has_pdl(reinterpret_cast<const void*>(kKernel)));
  const cudaLaunchConfig_t config{dim3(ctas), dim3(threads), size_t(shared_bytes),
                                  stream,     &pdl,          early};
  check_cuda(cudaLaunchKernelEx(&config, kKernel, args...), "a kernel launch");
}

}  // namespace sgmm
