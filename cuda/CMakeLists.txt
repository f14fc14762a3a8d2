find_package(nanobind CONFIG REQUIRED PATHS ${NANOBIND}/cmake NO_DEFAULT_PATH)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
include_directories(.)
include_directories(SYSTEM ${TOOLKIT}/include ${CUTLASS_HEADERS} ${FFI_HEADERS})
# A switch over an enum must name every value.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror=switch>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Werror=switch>")
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

nanobind_add_module(_kernels STABLE_ABI
  common/launch.cc
  ffi/aligned_copies.cc
  ffi/call.cc
  ffi/decode_layer_handler.cc
  ffi/gemm_handler.cc
  ffi/hidden_gradient_handler.cc
  ffi/module.cc
  ffi/operands.cc
  ffi/quantize_handler.cc
  ffi/routing_handlers.cc
  ffi/swizzled.cc
  gemm/registry.cc
  gemm/sm90/swapped/layer.cc
  pipeline/tensor_map.cc)
install(TARGETS _kernels LIBRARY DESTINATION jax_sgmm)

add_library(any_gpu OBJECT
  gemm/stream/stream.cu gemm/stream/convert_tokens.cu
  gemm/sm80/portable.cu gemm/sm80/mma_16bit.cu gemm/sm80/mma_fp8.cu gemm/sm80/mma_upcast.cu
  gemm/sm80/thin.cu
  quantize/amax_groups.cu quantize/amax_rows.cu
  quantize/dbias.cu quantize/dispatch.cu quantize/grouped.cu
  quantize/hidden_gradient.cu quantize/packed.cu quantize/weights.cu
  routing/balance.cu routing/combine.cu routing/route.cu routing/sort.cu)
# No code here is particular to Blackwell, so it shares the PTX of 9.0, which shortens the build.
set(with_own_ptx ${ARCHITECTURES})
foreach(architecture IN LISTS ARCHITECTURES)
  if(architecture MATCHES "^(1[0-9][0-9])-real$" AND "90-real" IN_LIST ARCHITECTURES)
    list(REMOVE_ITEM with_own_ptx ${architecture})
    target_compile_options(any_gpu PRIVATE -gencode=arch=compute_90,code=sm_${CMAKE_MATCH_1})
  endif()
endforeach()
set_target_properties(any_gpu PROPERTIES CUDA_ARCHITECTURES "${with_own_ptx}")
target_link_libraries(_kernels PRIVATE any_gpu)

if("90" IN_LIST ARCHITECTURES OR "90-real" IN_LIST ARCHITECTURES)
  add_library(hopper OBJECT
    gemm/sm90/fp8.cu gemm/sm90/16bit.cu gemm/sm90/upcast.cu gemm/sm90/fp8_decode.cu
    gemm/sm90/fp8_projection.cu gemm/sm90/dact.cu gemm/sm90/prepare.cu gemm/sm90/fp8_transposed.cu
    gemm/sm90/16bit_gathered.cu gemm/sm90/converted/upcast.cu gemm/sm90/converted/mxfp4.cu
    gemm/sm90/gemv/gemv.cu gemm/sm90/swapped/mxfp4.cu gemm/sm90/swapped/fp8.cu
    gemm/sm90/swapped/upcast.cu gemm/sm90/swapped/pack_tokens.cu)
  set_target_properties(hopper PROPERTIES
    CUDA_ARCHITECTURES 90a-real
    CUDA_COMPILER_LAUNCHER "sh;${CMAKE_CURRENT_SOURCE_DIR}/check_hopper_code.sh")
  target_compile_definitions(hopper PRIVATE $<$<BOOL:${SGMM_BOUNDED_WAITS}>:SGMM_BOUNDED_WAITS>)
  target_link_libraries(_kernels PRIVATE hopper)
endif()

include(../cmake/blackwell.cmake)

# A static runtime finds the driver only when used, so the module imports without one.
target_link_libraries(_kernels PRIVATE ${TOOLKIT}/lib/libcudart_static.a rt dl pthread)
