# Builds hostline::hostline for C++ programs or, with HOSTLINE_PYTHON, the Python module.
cmake_minimum_required(VERSION 3.26)
# A VERSION here would become that of a parent project that names none.
project(hostline LANGUAGES CXX)

file(STRINGS Cargo.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "([0-9]+)\\.([0-9]+)\\.([0-9]+)" version "${version_line}")
set(major ${CMAKE_MATCH_1})
set(minor ${CMAKE_MATCH_2})
set(patch ${CMAKE_MATCH_3})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Cargo.toml)
configure_file(cmake/version.hpp.in include/hostline/version.hpp @ONLY)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(hostlineConfigVersion.cmake
  VERSION ${version} COMPATIBILITY SameMajorVersion)

# A wheel that holds hostline as a subproject wants the C++ library.
string(COMPARE EQUAL "${SKBUILD_PROJECT_NAME}" hostline is_own_wheel)
option(HOSTLINE_PYTHON "Build the Python module in place of the C++ library" ${is_own_wheel})
set(HOSTLINE_CARGO_PROFILE release CACHE STRING "The profile that cargo builds")
set(HOSTLINE_CARGO_TARGET "" CACHE STRING "Rust's name for the target, when cross-compiling")
set(HOSTLINE_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")

include(cmake/cargo.cmake)
file(GLOB api_sources CONFIGURE_DEPENDS cpp/src/*.cpp)

if(HOSTLINE_PYTHON)
  add_subdirectory(cpp/python)
else()
  include(cmake/library.cmake)
endif()
