# A stand-in libcuda for tests on machines with no GPU. It is never installed.
cmake_minimum_required(VERSION 3.21)
project(standin LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
option(STANDIN_ASAN "Build the driver with AddressSanitizer" OFF)

if(NOT CUDA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia.cu13 as c; print(*c.__path__, sep=';', end='')"
    OUTPUT_VARIABLE wheel_roots ERROR_QUIET)
  find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${wheel_roots} /usr/local/cuda PATH_SUFFIXES include)
  if(NOT CUDA_INCLUDE_DIR)
    message(FATAL_ERROR "cuda.h is missing: pip install nvidia-cuda-runtime")
  endif()
endif()

file(STRINGS ${CUDA_INCLUDE_DIR}/cuda.h errors REGEX "^ +CUDA_(SUCCESS|ERROR_[A-Z0-9_]+) += ")
list(TRANSFORM errors REPLACE "^ +([A-Z0-9_]+).*" "{\\1, \"\\1\"},")
list(JOIN errors "\n" errors)
file(CONFIGURE OUTPUT error_names.inc CONTENT "${errors}\n")

# cudaTypedefs.h names each version of each call. The second version's symbol ends in _v2.
file(READ ${CUDA_INCLUDE_DIR}/cudaTypedefs.h typedefs)
string(REGEX MATCHALL "PFN_cu[A-Za-z0-9]+_v[0-9]+\\)" typedefs "${typedefs}")
list(REMOVE_DUPLICATES typedefs)
list(SORT typedefs COMPARE NATURAL)
foreach(typedef IN LISTS typedefs)
  string(REGEX MATCH "PFN_(.+)_v([0-9]+)" _ ${typedef})
  set(name ${CMAKE_MATCH_1})
  math(EXPR versions_of_${name} "0${versions_of_${name}} + 1")
  set(symbol ${name})
  if(versions_of_${name} GREATER 1)
    set(symbol ${name}_v${versions_of_${name}})
  endif()
  string(APPEND entry_points "ENTRY_POINT(${name}, ${CMAKE_MATCH_2}, ${symbol})\n")
endforeach()
file(CONFIGURE OUTPUT entry_points.inc CONTENT "${entry_points}")

# These flags make the compiler call blocks.cpp before each memory access of a kernel. No
# sanitizer's library takes part.
set(kernel_dir ${CMAKE_CURRENT_SOURCE_DIR}/../../cpp/kernels)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${kernel_dir}/*.cu *.cu)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(kernels OBJECT ${kernel_sources})
target_include_directories(kernels PRIVATE . ${kernel_dir})
target_compile_options(kernels PRIVATE -O1 -g1 -fno-strict-aliasing -Wno-unknown-pragmas
  -fsanitize=kernel-address,alignment)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_options(kernels PRIVATE --param=asan-instrumentation-with-call-threshold=0
    --param=asan-stack=0 --param=asan-globals=0)
else()
  target_compile_options(kernels PRIVATE "SHELL:-mllvm -asan-instrumentation-with-call-threshold=0"
    "SHELL:-mllvm -asan-stack=0" "SHELL:-mllvm -asan-globals=0")
endif()

find_package(Threads REQUIRED)
file(GLOB driver_sources CONFIGURE_DEPENDS *.cpp)
add_library(driver SHARED ${driver_sources})
target_include_directories(driver SYSTEM PRIVATE ${CUDA_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(driver PRIVATE -g1 -Wall -Wextra -Wno-missing-field-initializers)
target_precompile_headers(driver PRIVATE driver.hpp)
target_link_libraries(driver PRIVATE kernels Threads::Threads)
target_link_options(driver PRIVATE LINKER:-z,now,-z,nodelete,-Bsymbolic,--default-symver)
set_target_properties(driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
# Only the code that runs a kernel's threads is hot. It switches stacks, which a sanitizer
# cannot follow, and checks every access itself.
set_source_files_properties(blocks.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-O2;-fno-sanitize=address;-fcf-protection=none")
set_source_files_properties(entry_points.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
if(STANDIN_ASAN)
  target_compile_options(driver PRIVATE -fsanitize=address -DSTANDIN_ASAN)
  target_link_options(driver PRIVATE -fsanitize=address)
endif()

# An empty library that needs the driver, and not a link to it: once it is loaded by its path,
# both names mean the stand-in, also on a machine that has a real driver.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(cuda SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_options(cuda PRIVATE LINKER:--no-as-needed)
target_link_libraries(cuda PRIVATE driver)
set_target_properties(cuda PROPERTIES BUILD_RPATH_USE_ORIGIN ON)

# The toolkit's stub, as stubs/libcuda.so.
add_library(stub MODULE stub/libcuda.cpp)
target_link_options(stub PRIVATE LINKER:-soname,libcuda.so.1)
set_target_properties(stub PROPERTIES OUTPUT_NAME cuda LIBRARY_OUTPUT_DIRECTORY stubs)

# The CUDA runtime, for torch and CuPy.
file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(standin_runtime SHARED ${runtime_sources})
target_include_directories(standin_runtime SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
target_compile_options(standin_runtime PRIVATE -g1 -Wall -Wextra)
target_link_libraries(standin_runtime PRIVATE driver)
target_link_options(standin_runtime PRIVATE LINKER:-z,now,-z,nodelete,-Bsymbolic)
set_target_properties(standin_runtime PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
