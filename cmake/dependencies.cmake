# The CUDA toolkit and every header come from wheels. pip installs those into a new temporary folder
# for each build, which would make every object look out of date. So they are copied into the build
# folder, once for each version.

# Sets `variable` to the copy of `folder` in the Python package `package`. Further arguments name
# the wheels that fill that folder.
function(copy_from_wheels variable package folder)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c [[
import importlib.metadata, importlib.util, sys
package, *wheels = sys.argv[1:]
versions = dict.fromkeys(map(importlib.metadata.version, wheels))
print(importlib.util.find_spec(package).submodule_search_locations[0], "-".join(versions), sep=";")
]] ${package} ${ARGN}
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT found location versions)
  set(copy ${PROJECT_BINARY_DIR}/dependencies/${package}-${versions})
  if(NOT EXISTS ${copy})
    file(GLOB outdated ${PROJECT_BINARY_DIR}/dependencies/${package}-*)
    file(REMOVE_RECURSE ${copy}.partial ${outdated})
    file(COPY ${location}/${folder} DESTINATION ${copy}.partial)
    file(RENAME ${copy}.partial ${copy})  # so that an interrupted copy is never used
  endif()
  set(${variable} ${copy} PARENT_SCOPE)
endfunction()

copy_from_wheels(TOOLKIT nvidia.cu13 ""
  nvidia-cuda-nvcc nvidia-cuda-runtime nvidia-cuda-crt nvidia-nvvm nvidia-cuda-cccl)
copy_from_wheels(CUTLASS_HEADERS cutlass_library source/include/ nvidia-cutlass)
copy_from_wheels(FFI_HEADERS jaxlib include/ jaxlib)
copy_from_wheels(NANOBIND nanobind "" nanobind)
