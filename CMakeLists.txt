# Compiles kernels/*.cu into a kernel pack, <build>/pack. There is no host code, so the host's CPU has no say.
cmake_minimum_required(VERSION 3.20)
project(outpost_kernels LANGUAGES NONE)

set(OUTPOST_ARCHITECTURES "87" CACHE STRING "GPU architectures, such as 87 or 89,90a")
set(OUTPOST_CUDA "12.6" CACHE STRING "The CUDA release to compile with")
set(OUTPOST_COMPILER "auto" CACHE STRING "auto, nvcc or nvrtc")
set(OUTPOST_KERNELS "${PROJECT_SOURCE_DIR}/kernels" CACHE PATH "The folder of sources")

include(cmake/compiler.cmake)

if(DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(OUTPOST_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
endif()
string(REPLACE "," ";" architectures "${OUTPOST_ARCHITECTURES}")
list(REMOVE_DUPLICATES architectures)
list(SORT architectures COMPARE NATURAL)
if(NOT architectures MATCHES "^([89][0-9][af]?(;|$)|1[0-9][0-9][af]?(;|$))+$")
  message(FATAL_ERROR "'${OUTPOST_ARCHITECTURES}' is not a list of architectures from 80 up, such as 87 or 89,90a.")
endif()

# PTX with an a or f suffix is tied to its GPU, so the pack carries the plain form of the lowest architecture.
list(GET architectures 0 lowest)
string(REGEX REPLACE "[af]$" "" ptx_architecture "${lowest}")
set(targets ${architectures} ${ptx_architecture})
list(REMOVE_DUPLICATES targets)

file(GLOB sources CONFIGURE_DEPENDS "${OUTPOST_KERNELS}/*.cu")
file(GLOB headers CONFIGURE_DEPENDS "${OUTPOST_KERNELS}/*.cuh")
if(NOT sources)
  message(FATAL_ERROR "${OUTPOST_KERNELS} holds no .cu files.")
endif()

foreach(source IN LISTS sources)
  cmake_path(GET source STEM stem)
  foreach(target IN LISTS targets)
    file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/sm_${target}" "${PROJECT_BINARY_DIR}/compute_${target}")
    compile_kernel("${source}" ${target} compute_${target}/${stem}.ptx sm_${target}/${stem}.cubin ${headers})
  endforeach()
  foreach(architecture IN LISTS architectures)
    list(APPEND files sm_${architecture}/${stem}.cubin)
  endforeach()
  list(APPEND files compute_${ptx_architecture}/${stem}.ptx)
endforeach()

configure_file(cmake/pack.cmake pack.cmake @ONLY)
add_custom_command(
  OUTPUT pack/manifest.json
  COMMAND "${CMAKE_COMMAND}" -P pack.cmake
  DEPENDS ${files} "${PROJECT_BINARY_DIR}/pack.cmake"
  COMMENT "Writing the pack"
  VERBATIM)
add_custom_target(pack ALL DEPENDS pack/manifest.json)
