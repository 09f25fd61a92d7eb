# Builds the compiled half of the Python package:
#
#   hostline/lib/libhostline.so   all of the code: Rust, the nanobind shim here, and the C++ API
#   hostline/_core.*.so           an empty module, through which Python finds that library
#   hostline/include, hostline/lib/cmake    what other extensions need to link the same library

# scikit-build-core names the stable ABI's component only where the wheel's tag promises it.
if(NOT SKBUILD)
  set(SKBUILD_SABI_COMPONENT Development.SABIModule)
endif()
find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS ${SKBUILD_SABI_COMPONENT})

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# Not cached: an isolated build has its tools in a new place each time.
unset(nanobind_DIR CACHE)
find_package(nanobind CONFIG REQUIRED)

execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tools/find_nvcc.py"
  OUTPUT_VARIABLE nvcc OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core STABLE_ABI FREE_THREADED NOMINSIZE NB_DOMAIN hostline ${sources})

get_target_property(module_suffix _core SUFFIX)
if(module_suffix MATCHES abi3)
  set(features abi3)
endif()
hostline_add_crate(python TOPICS bridge/* python/* FEATURES ${features}
  ENVIRONMENT "CUDACXX=${nvcc}" "PYO3_PYTHON=${Python_EXECUTABLE}" PYO3_BUILD_EXTENSION_MODULE=1)
hostline_link_crate(_core python)
target_include_directories(_core PRIVATE .)
target_precompile_headers(_core PRIVATE shim.hpp)

# nanobind hides every symbol of its target, so the C++ API is compiled apart.
file(GLOB extension_sources CONFIGURE_DEPENDS ../extension/*.cpp)
add_library(hostline_api OBJECT ${api_sources} ${extension_sources})
add_dependencies(hostline_api hostline_python_cargo)
set_target_properties(hostline_api PROPERTIES
  POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(hostline_api PRIVATE cxx_std_17)
target_include_directories(hostline_api PRIVATE
  . ../include ../src "${PROJECT_BINARY_DIR}/include" ${Python_INCLUDE_DIRS})
target_link_libraries(_core PRIVATE hostline_api)

configure_file(exports.map.in exports.map @ONLY)
set_target_properties(_core PROPERTIES OUTPUT_NAME libhostline SUFFIX .so
  LINK_DEPENDS "${CMAKE_CURRENT_BINARY_DIR}/exports.map")
target_link_options(_core PRIVATE "LINKER:-soname,libhostline.so,-Bsymbolic,--gc-sections"
  "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")

# Python looks up a module's entry point with dlsym, which also searches the module's dependencies.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(empty_module MODULE "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")
add_dependencies(empty_module _core)
target_link_libraries(empty_module PRIVATE -Wl,--no-as-needed "$<TARGET_FILE:_core>")
set_target_properties(empty_module PROPERTIES PREFIX "" OUTPUT_NAME _core SUFFIX ${module_suffix}
  INSTALL_RPATH "$ORIGIN/lib" BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS empty_module LIBRARY DESTINATION hostline)
install(TARGETS _core LIBRARY DESTINATION hostline/lib)
install(DIRECTORY ../include/ DESTINATION hostline/include PATTERN .* EXCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/include/hostline/version.hpp"
  DESTINATION hostline/include/hostline)
install(FILES hostlineConfig.cmake "${PROJECT_BINARY_DIR}/hostlineConfigVersion.cmake"
  DESTINATION hostline/lib/cmake/hostline)
