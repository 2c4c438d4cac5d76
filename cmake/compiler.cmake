# Finds a compiler of the CUDA release OUTPOST_CUDA. Sets `compiler` and `cuda_version`, and defines compile_kernel().

if(NOT OUTPOST_CUDA MATCHES "^([0-9]+)\\.[0-9]+$")
  message(FATAL_ERROR "'${OUTPOST_CUDA}' is not a CUDA release, such as 12.6.")
endif()
set(cuda_major ${CMAKE_MATCH_1})
if(NOT OUTPOST_COMPILER MATCHES "^(auto|nvcc|nvrtc)$")
  message(FATAL_ERROR "OUTPOST_COMPILER is '${OUTPOST_COMPILER}', not auto, nvcc or nvrtc.")
endif()

# Sets `nvcc` and `cuda_version` from the first nvcc whose release matches the pattern.
function(find_nvcc pattern)
  string(REPLACE ":" ";" candidates "$ENV{PATH}")
  list(TRANSFORM candidates APPEND /nvcc)
  # JetPack leaves its toolkit off the PATH.
  file(GLOB installed /usr/local/cuda*/bin/nvcc)
  foreach(candidate ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} "$ENV{CUDA_HOME}/bin/nvcc" ${candidates} ${installed})
    execute_process(COMMAND "${candidate}" --version OUTPUT_VARIABLE banner ERROR_QUIET TIMEOUT 20)
    if(banner MATCHES "release (${pattern}),")
      set(nvcc "${candidate}" PARENT_SCOPE)
      set(cuda_version ${CMAKE_MATCH_1} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# nvcc cannot even preprocess without a host compiler.
find_program(OUTPOST_HOST_COMPILER g++)
if(OUTPOST_COMPILER STREQUAL "auto" AND NOT OUTPOST_HOST_COMPILER)
  set(OUTPOST_COMPILER nvrtc)
endif()
if(NOT OUTPOST_COMPILER STREQUAL "nvrtc")
  find_nvcc("${OUTPOST_CUDA}")
endif()

set(nvrtc_script "${CMAKE_CURRENT_LIST_DIR}/nvrtc.py")
if(NOT nvcc AND NOT OUTPOST_COMPILER STREQUAL "nvcc")
  find_program(OUTPOST_PYTHON python3 REQUIRED)
  message(STATUS "Using NVRTC ${OUTPOST_CUDA} from NVIDIA's wheels")
  execute_process(
    COMMAND "${OUTPOST_PYTHON}" "${nvrtc_script}" install ${OUTPOST_CUDA}
    OUTPUT_VARIABLE nvrtc OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(cuda_version ${OUTPOST_CUDA})
endif()

if(NOT nvcc AND NOT nvrtc AND NOT OUTPOST_COMPILER STREQUAL "nvrtc")
  # Cubins load on any driver of their major release, so this still serves a machine with no network.
  find_nvcc("${cuda_major}\\.[0-9]+")
endif()

if(nvcc)
  set(compiler "nvcc ${cuda_version}")
elseif(nvrtc)
  set(compiler "NVRTC ${cuda_version}")
else()
  message(FATAL_ERROR "There is no compiler for CUDA ${OUTPOST_CUDA}. Put its nvcc on the PATH, or let pip reach NVIDIA's wheels.")
endif()
message(STATUS "Compiler: ${compiler}")

# Further arguments are the headers that the source may include.
function(compile_kernel source architecture ptx cubin)
  if(nvcc)
    set(commands
      COMMAND "${nvcc}" -std=c++17 -arch=compute_${architecture} -ptx "${source}" -o ${ptx}
      COMMAND "${nvcc}" -arch=sm_${architecture} -cubin ${ptx} -o ${cubin})
  else()
    set(commands
      COMMAND "${OUTPOST_PYTHON}" "${nvrtc_script}" compile "${nvrtc}" "${source}" ${architecture} ${ptx} ${cubin})
  endif()
  add_custom_command(OUTPUT ${ptx} ${cubin} ${commands} DEPENDS "${source}" ${ARGN} COMMENT "Compiling ${cubin}" VERBATIM)
endfunction()
