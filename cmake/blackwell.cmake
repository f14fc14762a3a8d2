# Adds the kernels of cuda/gemm/sm100/ to the extension, if SGMM_BLACKWELL asks for them:
#   ON        CUTLASS's kernels for compute capability 10.x
#   STAND_IN  for tests on Hopper: CUTLASS's Hopper kernels, and a slow one for block scales
if(NOT SGMM_BLACKWELL)
  return()
endif()

set(variants Bf16Forward Bf16Dgrad Bf16Wgrad)
add_library(blackwell OBJECT gemm/sm100/wrapper.cu gemm/sm100/swizzle.cu quantize/swizzled.cu)
if(SGMM_BLACKWELL STREQUAL "STAND_IN")
  set(options -DSGMM_STAND_IN -gencode=arch=compute_90a,code=sm_90a)
  target_sources(blackwell PRIVATE gemm/sm100/reference.cu)
else()
  # Code for this family runs on every 10.x, and on no other GPU.
  set(options -gencode=arch=compute_100f,code=sm_100f)
  list(APPEND variants Mxfp8 Mxfp8ToF32 Mxfp4 Nvfp4)
endif()

# Each of these takes gigabytes of memory to compile, so only two compile at a time.
set_property(GLOBAL APPEND PROPERTY JOB_POOLS cutlass=2)
foreach(variant IN LISTS variants)
  add_library(${variant} OBJECT gemm/sm100/kernel.cu)
  target_compile_definitions(${variant} PRIVATE SGMM_VARIANT=${variant})
  set_target_properties(${variant} PROPERTIES JOB_POOL_COMPILE cutlass)
endforeach()

foreach(target blackwell ${variants})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${target} PRIVATE ${options})
  target_link_libraries(_kernels PRIVATE ${target})
endforeach()
