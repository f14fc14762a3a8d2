# Chooses the GPUs to build for. It sets ARCHITECTURES, a list in CMake's notation: "90-real" is
# machine code for compute capability 9.0, "90-virtual" is PTX, and "90" is both.

# 8.9 is the first with FP8 casts, so its PTX is what GPUs without machine code here compile.
set(BROAD_ARCHITECTURES 80-real 89 90-real 100-real 120-real)

execute_process(COMMAND ${TOOLKIT}/bin/nvcc --list-gpu-code
                OUTPUT_VARIABLE nvcc_codes COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[89][0-9]|[1-9][0-9][0-9]" SUPPORTED_CAPABILITIES "${nvcc_codes}")

# The architectures of this machine's GPUs, or the broad list if none of them can run the kernels.
function(local_architectures variable)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_QUIET TIMEOUT 60)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${report}")
  list(TRANSFORM capabilities REPLACE "\\." "")
  set(found "")
  foreach(capability IN LISTS capabilities)
    if(capability IN_LIST SUPPORTED_CAPABILITIES)
      list(APPEND found ${capability}-real)
    elseif(capability GREATER 80)  # newer than this nvcc, so its driver has to compile PTX
      list(APPEND found 89-virtual)
    endif()
  endforeach()
  if(failed OR NOT found)
    set(found ${BROAD_ARCHITECTURES})
  endif()
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# The architectures in `request`. It may also have them as people write them for other tools, such
# as "8.0 9.0a" or "sm_90".
function(requested_architectures variable request)
  string(REGEX MATCHALL "[^;, ]+" entries "${request}")
  set(found "")
  foreach(entry IN LISTS entries)
    string(REPLACE "." "" digits ${entry})
    if(entry STREQUAL "native")
      local_architectures(local)
      list(APPEND found ${local})
    elseif(entry MATCHES "^all(-major)?$")
      list(APPEND found ${BROAD_ARCHITECTURES})
    else()
      string(REGEX REPLACE "^(sm_)?([0-9]+)[af]?(-real|-virtual)?$" "\\2" capability ${digits})
      set(kind ${CMAKE_MATCH_3})
      if(capability IN_LIST SUPPORTED_CAPABILITIES)
        list(APPEND found ${capability}${kind})
      elseif(NOT capability LESS 80)  # older GPUs take the XLA path, and need no code
        set(found "")
        break()
      endif()
    endif()
  endforeach()
  if(NOT found)
    list(JOIN SUPPORTED_CAPABILITIES ", " choices)
    message(FATAL_ERROR "CUDAARCHS is \"${request}\", but must be \"native\", \"all\", or a list "
                        "such as \"80;90\" of these compute capabilities: ${choices}")
  endif()
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

if("$ENV{CUDAARCHS}" STREQUAL "")
  local_architectures(ARCHITECTURES)
else()
  requested_architectures(ARCHITECTURES "$ENV{CUDAARCHS}")
endif()
list(REMOVE_DUPLICATES ARCHITECTURES)
message(STATUS "Building the kernels for ${ARCHITECTURES}")
