# The extension module hostline._core: every .cpp file here, over rust/python.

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

get_target_property(suffix _core SUFFIX)
if(suffix MATCHES abi3)
  set(features abi3)
endif()
hostline_add_crate(python TOPICS python/* FEATURES ${features}
  ENVIRONMENT "CUDACXX=${nvcc}" "PYO3_PYTHON=${Python_EXECUTABLE}" PYO3_BUILD_EXTENSION_MODULE=1)
hostline_link_crate(_core python)

target_include_directories(_core PRIVATE .)
target_precompile_headers(_core PRIVATE shim.hpp)
# Another module in the process may have its own cxx and Rust, so none of ours is exported.
target_link_options(_core PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" LINKER:--gc-sections)
install(TARGETS _core LIBRARY DESTINATION hostline)
