# The C++ tests, under AddressSanitizer and UBSan. check_consumers.py builds and runs them.
cmake_minimum_required(VERSION 3.26)
project(hostline_tests LANGUAGES CXX)

add_compile_options(-g1 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror
  -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)

include(consumer/isolation.cmake)
note_surroundings()
add_subdirectory(../.. hostline)
check_surroundings("${CMAKE_CURRENT_SOURCE_DIR}/../..")

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# SNIPPETS is a source made of the examples in docs/cpp.md.
add_executable(tests ${sources} ${SNIPPETS})
set_target_properties(tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 4)
set_source_files_properties(${SNIPPETS} PROPERTIES COMPILE_OPTIONS -Wno-unused)
target_include_directories(tests PRIVATE .)
target_link_libraries(tests PRIVATE hostline::hostline)
target_compile_definitions(tests PRIVATE
  TEST_KERNELS="${PROJECT_SOURCE_DIR}/../../python/hostline/_selftest/cuda/kernels.ptx")
