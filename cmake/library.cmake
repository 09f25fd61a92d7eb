# The C++ library hostline::hostline, and its installation.

option(HOSTLINE_INSTALL "Install hostline's library, headers and package" ${PROJECT_IS_TOP_LEVEL})
set(HOSTLINE_CUDA_ARCHITECTURES "" CACHE STRING "Such as 90 or 80;90, in place of every GPU")

# HOSTLINE_NVCC may also be set to a path, or to OFF.
if(CMAKE_CUDA_COMPILER MATCHES "nvcc$")
  find_program(HOSTLINE_NVCC "${CMAKE_CUDA_COMPILER}" REQUIRED)
elseif("$ENV{CUDACXX}" MATCHES "nvcc$")
  find_program(HOSTLINE_NVCC "$ENV{CUDACXX}" REQUIRED)
endif()
find_program(HOSTLINE_NVCC nvcc
  HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda PATH_SUFFIXES bin DOC "The nvcc that compiles hostline's kernels, or OFF")
if(HOSTLINE_NVCC)
  message(STATUS "hostline: compiling the CUDA kernels with ${HOSTLINE_NVCC}")
  set(environment "CUDACXX=${HOSTLINE_NVCC}")
else()
  message(STATUS "hostline: no nvcc, so building the CPU device alone; set HOSTLINE_NVCC for GPUs")
  set(environment CUDACXX=OFF)
endif()
if(HOSTLINE_CUDA_ARCHITECTURES)
  list(JOIN HOSTLINE_CUDA_ARCHITECTURES , architectures)
  list(APPEND environment "HOSTLINE_CUDA_ARCHITECTURES=${architectures}")
endif()

hostline_add_crate(bridge TOPICS bridge/* ENVIRONMENT ${environment})
add_library(hostline STATIC ${api_sources})
add_library(hostline::hostline ALIAS hostline)
# Generated sources repeat their types, so they cannot share a translation unit.
set_target_properties(hostline PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
hostline_link_crate(hostline bridge)
# A shared library that links hostline keeps its copy private. Otherwise two such libraries in one
# process, or one and another user of cxx, could call into each other's copies.
target_link_options(hostline INTERFACE
  "LINKER:--exclude-libs=$<TARGET_FILE_NAME:$<TARGET_NAME:hostline>>:libhostline_bridge.a")

if(HOSTLINE_INSTALL)
  include(GNUInstallDirs)
  set(package "${CMAKE_INSTALL_LIBDIR}/cmake/hostline")
  set(archive "${CMAKE_INSTALL_LIBDIR}/libhostline_bridge.a")
  cmake_path(ABSOLUTE_PATH archive BASE_DIRECTORY "$<INSTALL_PREFIX>")
  target_link_libraries(hostline INTERFACE
    "$<INSTALL_INTERFACE:${archive};${rust_system_libraries}>")

  install(TARGETS hostline EXPORT hostline INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(FILES "$<TARGET_FILE:hostline_bridge_archive>" TYPE LIB)
  install(DIRECTORY cpp/include/ "${PROJECT_BINARY_DIR}/include/" TYPE INCLUDE
    PATTERN *.cc EXCLUDE PATTERN .* EXCLUDE PATTERN python.hpp EXCLUDE)
  install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATAROOTDIR}/doc/hostline")
  install(EXPORT hostline NAMESPACE hostline:: FILE hostlineConfig.cmake DESTINATION "${package}")
  install(FILES "${PROJECT_BINARY_DIR}/hostlineConfigVersion.cmake" DESTINATION "${package}")
endif()
