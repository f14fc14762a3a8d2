cmake_minimum_required(VERSION 3.26)
project(jax_sgmm LANGUAGES CXX)

option(SGMM_BOUNDED_WAITS "Trap when a Hopper kernel waits at a barrier for seconds" OFF)
set(SGMM_BLACKWELL OFF CACHE STRING "Build CUTLASS's kernels for 10.x: OFF, ON or STAND_IN")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
include(cmake/dependencies.cmake)
include(cmake/architectures.cmake)

set(CMAKE_CUDA_COMPILER ${TOOLKIT}/bin/nvcc)
set(CMAKE_CUDA_ARCHITECTURES 80)  # only for CMake's test of the compiler
string(APPEND CMAKE_CUDA_FLAGS " -L${TOOLKIT}/lib")
enable_language(CUDA)

# Before each install by pip, scikit-build-core deletes the top folder's CMakeFiles. Objects that
# are built in a subfolder outlive that.
add_subdirectory(cuda)
