cmake_minimum_required(VERSION 3.26)
project(sampler LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(hostline 0.2 CONFIG REQUIRED)

nanobind_add_module(_sampler sampler.cpp)
target_link_libraries(_sampler PRIVATE hostline::hostline)
install(TARGETS _sampler LIBRARY DESTINATION sampler)
