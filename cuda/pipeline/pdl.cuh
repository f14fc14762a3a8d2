// Programmatic dependent launch (PDL): a kernel starts up while the previous one ends.
#pragma once

namespace sgmm {

// Waits until the writes of the previous kernel can be read.
__device__ inline void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ inline void pdl_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace sgmm
