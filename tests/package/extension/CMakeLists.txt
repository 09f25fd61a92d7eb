# An extension that test_extension.py builds. It uses the plain C API, and no binding library.
cmake_minimum_required(VERSION 3.26)
project(probe LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(hostline 0.1 REQUIRED)

Python_add_library(probe MODULE probe.cpp)
target_compile_options(probe PRIVATE -Wall -Wextra -Werror -Wno-missing-field-initializers)
target_link_libraries(probe PRIVATE hostline::hostline)
install(TARGETS probe LIBRARY DESTINATION .)
