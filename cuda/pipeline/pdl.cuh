// Programmatic dependent launch (PDL): a kernel starts up while the previous one ends.
#pragma once

namespace sgmm {

// Waits until the writes of the previous kernel can be read.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Lets the next kernel start, once every CTA of this one has called this or has exited.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

}  // namespace sgmm
