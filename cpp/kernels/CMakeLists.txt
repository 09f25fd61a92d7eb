# Compiles each .cu file here to one fatbin, and lists the fatbins in images.txt. The list is empty
# where there is no nvcc. Beside each NAME.fatbin lies NAME.ptx, which names its kernels.
# rust/runtime/build.rs runs this project and embeds its results.
#
# Environment:
#   CUDACXX                      the nvcc to use, in place of the one on PATH
#   HOSTLINE_CUDA_ARCHITECTURES  such as "90" or "80;90", in place of every architecture
cmake_minimum_required(VERSION 3.21)
project(hostline_kernels LANGUAGES NONE)

# Machine code for x.0 also runs on every later x.y, so one entry serves a generation.
set(supported 75 80 90 100 110 120)

function(choose_architectures nvcc result)
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known RESULT_VARIABLE failure)
  if(failure)
    message(FATAL_ERROR "Cannot run ${nvcc} (${failure}); set CUDACXX to a working nvcc")
  endif()
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  string(REGEX MATCHALL "[^;, ]+" chosen "$ENV{HOSTLINE_CUDA_ARCHITECTURES}")
  list(TRANSFORM chosen REPLACE "^sm_|\\." "")
  foreach(architecture IN LISTS chosen)
    if(NOT architecture IN_LIST known)
      message(FATAL_ERROR
        "HOSTLINE_CUDA_ARCHITECTURES names ${architecture}; ${nvcc} can build ${known}")
    endif()
  endforeach()
  if(NOT chosen)
    foreach(architecture IN LISTS supported)
      if(architecture IN_LIST known)
        list(APPEND chosen ${architecture})
      endif()
    endforeach()
  endif()
  list(SORT chosen COMPARE NATURAL)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

if(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc "$ENV{CUDACXX}")
else()
  find_program(nvcc nvcc NO_CACHE NO_DEFAULT_PATH PATHS ENV PATH)
endif()

set(images)
if(nvcc)
  choose_architectures("${nvcc}" architectures)
  set(flags -fatbin -std=c++17 -O3 -Xfatbin=-compress-all)
  foreach(architecture IN LISTS architectures)
    list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  # The driver compiles this PTX for GPUs that are newer than the list.
  list(GET architectures -1 newest)
  list(APPEND flags -gencode=arch=compute_${newest},code=compute_${newest})

  # Rewritten only when it differs, so a change of compiler or flags rebuilds under any generator.
  file(CONFIGURE OUTPUT command.txt CONTENT "${nvcc};${flags}")

  file(GLOB sources CONFIGURE_DEPENDS *.cu)
  foreach(source IN LISTS sources)
    cmake_path(GET source STEM name)
    set(image "${PROJECT_BINARY_DIR}/${name}.fatbin")
    set(kept "${PROJECT_BINARY_DIR}/${name}.kept")
    # nvcc puts the architecture in the names of its intermediate files only if there are several.
    if(architectures STREQUAL newest)
      set(ptx "${kept}/${name}.ptx")
    else()
      set(ptx "${kept}/${name}.compute_${newest}.ptx")
    endif()
    add_custom_command(
      OUTPUT "${image}" "${PROJECT_BINARY_DIR}/${name}.ptx"
      COMMAND "${CMAKE_COMMAND}" -E make_directory "${kept}"
      COMMAND "${nvcc}" ${flags} --keep --keep-dir "${kept}" -MMD -MF "${image}.d" -o "${image}"
              "${source}"
      COMMAND "${CMAKE_COMMAND}" -E copy "${ptx}" "${PROJECT_BINARY_DIR}/${name}.ptx"
      COMMAND "${CMAKE_COMMAND}" -E rm -r "${kept}"
      DEPENDS "${source}" "${PROJECT_BINARY_DIR}/command.txt"
      DEPFILE "${image}.d"
      VERBATIM)
    list(APPEND images "${image}")
  endforeach()
endif()

add_custom_target(kernels ALL DEPENDS ${images})
list(JOIN images "\n" lines)
file(WRITE "${PROJECT_BINARY_DIR}/images.txt" "${lines}")
