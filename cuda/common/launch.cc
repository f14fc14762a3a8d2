#include "common/launch.h"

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
  for (const auto& [kernel, target] : registered_kernels()) {
    if (!runs_on(target, capability_of(device))) continue;
    cudaFuncAttributes attributes;  // asking for them loads the kernel
    check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  }
  loaded_devices.insert(device);
}

}  // namespace sgmm
