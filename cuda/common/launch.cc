#include "common/launch.h"

#include <future>
#include <mutex>
#include <set>
#include <vector>

namespace sgmm {
namespace {

auto& registered_kernels() {
  static std::vector<std::pair<const void*, Target>> kernels;
  return kernels;
}

}  // namespace

bool register_kernel(const void* kernel, Target target) {
  registered_kernels().emplace_back(kernel, target);
  return true;
}

void load_kernels() {
  static std::mutex mutex;
  static std::set<int> loaded_devices;
  const int device = current_device();
  const std::lock_guard lock(mutex);
  if (loaded_devices.contains(device)) return;
  const int capability = capability_of(device);
  bool has_hopper_code = false;
  for (const auto& [kernel, target] : registered_kernels()) {
    if (!runs_on(target, capability)) continue;
    cudaFuncAttributes attributes;  // asking for them loads the kernel
    check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    // These GPUs also accept code for 8.0, in which the FP8 kernel is empty.
    require(target != Target::kFp8MmaSync || attributes.ptxVersion >= 89,
            "this build has no FP8 code for this GPU; install it again on this machine");
    has_hopper_code |= target == Target::kHopper;
  }
  require(has_hopper_code || !runs_on(Target::kHopper, capability),
          "this build has no code for Hopper; install it again on this machine");
  loaded_devices.insert(device);
}

bool has_code_for(int device) {
  // Another thread asks, so that the caller's current device and last error stay as they are.
  const auto loads = [device] {
    try {
      check_cuda(cudaSetDevice(device), "cudaSetDevice");
      load_kernels();
      return true;
    } catch (const std::exception&) {
      if (cudaGetLastError() == cudaErrorMemoryAllocation) {
        throw std::runtime_error(
            "the GPU has too little free memory to load the kernels of jax_sgmm. Lower "
            "XLA_PYTHON_CLIENT_MEM_FRACTION, or stop other processes that use this GPU");
      }
      return false;
    }
  };
  return std::async(std::launch::async, loads).get();
}

}  // namespace sgmm
