// Programmatic dependent launch (PDL): a kernel starts up while the previous one ends.
#pragma once

namespace sgmm {

// Until its writes can be read.
__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace sgmm
