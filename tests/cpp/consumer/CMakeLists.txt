# A project that fetches hostline from REPOSITORY, or else finds it installed.
cmake_minimum_required(VERSION 3.26)
project(consumer LANGUAGES CXX)

if(REPOSITORY)
  include(FetchContent)
  include(isolation.cmake)
  note_surroundings()
  # The files are those that the shared target folder was built from; old dates tell cargo so.
  FetchContent_Declare(hostline GIT_REPOSITORY "${REPOSITORY}" GIT_TAG main
    PATCH_COMMAND find . -exec touch -d 2020-01-01 {} +)
  FetchContent_MakeAvailable(hostline)
  check_surroundings("${hostline_SOURCE_DIR}")
else()
  find_package(hostline 0.1 REQUIRED)
endif()

# A shared library, as a plug-in or another project's Python module would be.
add_library(plugin SHARED plugin.cpp)
target_include_directories(plugin PRIVATE own)
target_link_libraries(plugin PRIVATE hostline::hostline)

add_executable(app app.cpp)
target_link_libraries(app PRIVATE plugin)
install(TARGETS app)
