cmake_minimum_required(VERSION 3.26)
project(jax_sgmm LANGUAGES CXX)

option(SGMM_BOUNDED_WAITS "Trap when a Hopper kernel waits at a barrier for seconds" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# The toolkit and every header come from wheels, which are located without being imported.
function(locate_package variable name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations[:1])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()
locate_package(TOOLKIT nvidia.cu13)
locate_package(CUTLASS cutlass_library)
locate_package(JAXLIB jaxlib)
locate_package(nanobind_ROOT nanobind)

set(CMAKE_CUDA_COMPILER ${TOOLKIT}/bin/nvcc)
set(CMAKE_CUDA_ARCHITECTURES 80)
string(APPEND CMAKE_CUDA_FLAGS " -L${TOOLKIT}/lib")
enable_language(CUDA)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
include_directories(cuda)
include_directories(SYSTEM ${TOOLKIT}/include ${CUTLASS}/source/include ${JAXLIB}/include)
# A switch over an enum must name every value.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror=switch>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Werror=switch>")
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

add_library(hopper OBJECT
  cuda/gemm/sm90/fp8.cu cuda/gemm/sm90/16bit.cu cuda/gemm/sm90/upcast.cu
  cuda/gemm/sm90/fp8_decode.cu cuda/gemm/sm90/fp8_projection.cu cuda/gemm/sm90/dact.cu
  cuda/gemm/sm90/prepare.cu)
set_target_properties(hopper PROPERTIES
  CUDA_ARCHITECTURES 90a-real
  CUDA_COMPILER_LAUNCHER "sh;${PROJECT_SOURCE_DIR}/cuda/check_hopper_code.sh")
target_compile_definitions(hopper PRIVATE $<$<BOOL:${SGMM_BOUNDED_WAITS}>:SGMM_BOUNDED_WAITS>)

# 8.9 is the first with FP8 casts, so its PTX is what GPUs without machine code here compile.
set(SGMM_ARCHITECTURES "80-real;89;90-real;100-real;120-real" CACHE STRING "For all other kernels")
add_library(portable OBJECT cuda/gemm/stream/stream.cu cuda/gemm/stream/convert_tokens.cu
  cuda/gemm/sm80/portable.cu
  cuda/gemm/sm80/mma_16bit.cu cuda/gemm/sm80/mma_fp8.cu cuda/gemm/sm80/mma_upcast.cu
  cuda/quantize/dbias.cu cuda/quantize/dispatch.cu cuda/quantize/grouped.cu
  cuda/quantize/hidden_gradient.cu cuda/quantize/packed.cu cuda/quantize/squares.cu
  cuda/routing/combine.cu cuda/routing/sort.cu)
# No code here is particular to Blackwell, so it shares the PTX of 9.0, which shortens the build.
set(architectures ${SGMM_ARCHITECTURES})
foreach(architecture IN LISTS SGMM_ARCHITECTURES)
  if(architecture MATCHES "^(1[0-9][0-9])-real$" AND "90-real" IN_LIST SGMM_ARCHITECTURES)
    list(REMOVE_ITEM architectures ${architecture})
    target_compile_options(portable PRIVATE -gencode=arch=compute_90,code=sm_${CMAKE_MATCH_1})
  endif()
endforeach()
set_target_properties(portable PROPERTIES CUDA_ARCHITECTURES "${architectures}")

nanobind_add_module(_kernels STABLE_ABI
  cuda/ffi/aligned_copies.cc
  cuda/ffi/call.cc
  cuda/ffi/decode_layer_handler.cc
  cuda/ffi/operands.cc
  cuda/ffi/hidden_gradient_handler.cc
  cuda/ffi/module.cc
  cuda/ffi/routing_handlers.cc
  cuda/ffi/gemm_handler.cc
  cuda/ffi/quantize_handler.cc
  cuda/common/launch.cc
  cuda/gemm/registry.cc
  cuda/pipeline/tensor_map.cc
  cuda/ffi/activation.cc)
# A static runtime finds the driver only when used, so the module imports without one.
target_link_libraries(_kernels PRIVATE hopper portable ${TOOLKIT}/lib/libcudart_static.a rt dl pthread)
install(TARGETS _kernels LIBRARY DESTINATION jax_sgmm)
