# Runs cargo, and brings its static library and the sources that cxx generates into CMake.

find_program(HOSTLINE_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT HOSTLINE_CARGO)
  message(FATAL_ERROR "cargo is missing: install Rust 1.94 or later from https://rustup.rs")
endif()
set(rust_system_libraries pthread ${CMAKE_DL_LIBS} rt m)

# Builds rust/<crate> as the imported library hostline_<crate>_archive.
#
#   TOPICS       its cxx modules, as <bridge>/<topic> or <bridge>/*. Each is the file
#                rust/<bridge>/src/ffi/<topic>.rs, and becomes the header
#                hostline/<bridge>/<topic>.rs.h and a source beside it
#   FEATURES     cargo features
#   ENVIRONMENT  NAME=value for cargo
function(hostline_add_crate crate)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "TOPICS;FEATURES;ENVIRONMENT")
  string(REGEX REPLACE "^dev$" debug profile_dir "${HOSTLINE_CARGO_PROFILE}")
  set(options --profile ${HOSTLINE_CARGO_PROFILE})
  set(results "${HOSTLINE_CARGO_TARGET_DIR}")
  if(HOSTLINE_CARGO_TARGET)
    list(APPEND options --target ${HOSTLINE_CARGO_TARGET})
    cmake_path(APPEND results ${HOSTLINE_CARGO_TARGET})
  endif()
  set(archive "${results}/${profile_dir}/libhostline_${crate}.a")
  set(from "${HOSTLINE_CARGO_TARGET_DIR}/cxxbridge")
  set(to "${PROJECT_BINARY_DIR}/include")

  # A copy keeps its time stamp unless it changes, so an edit of Rust alone recompiles no C++.
  set(copy "${CMAKE_COMMAND}" -E copy_if_different)
  set(generated "${to}/rust/cxx.h")
  set(copies COMMAND ${copy} "${from}/rust/cxx.h" "${generated}")
  foreach(pattern IN LISTS arg_TOPICS)
    cmake_path(GET pattern PARENT_PATH bridge)
    cmake_path(GET pattern FILENAME stem)
    file(GLOB topics CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/rust/${bridge}/src/ffi/${stem}.rs")
    list(FILTER topics EXCLUDE REGEX "/mod\\.rs$")
    foreach(topic IN LISTS topics)
      cmake_path(GET topic FILENAME name)
      foreach(file ${name}.h ${name}.cc)
        list(APPEND generated "${to}/hostline/${bridge}/${file}")
        list(APPEND copies COMMAND ${copy}
          "${from}/hostline-${bridge}/src/ffi/${file}" "${to}/hostline/${bridge}/${file}")
      endforeach()
    endforeach()
  endforeach()

  list(TRANSFORM arg_FEATURES PREPEND --features=)
  # This always runs, because only cargo knows what is out of date. The target folder is given in
  # the environment, because cxx reads it there to place its headers.
  add_custom_target(hostline_${crate}_cargo
    COMMAND "${CMAKE_COMMAND}" -E env "CMAKE=${CMAKE_COMMAND}" ${arg_ENVIRONMENT}
      "CARGO_TARGET_DIR=${HOSTLINE_CARGO_TARGET_DIR}"
      "${HOSTLINE_CARGO}" rustc --package hostline-${crate} --lib --crate-type staticlib
      ${options} ${arg_FEATURES}
    ${copies}
    BYPRODUCTS "${archive}" ${generated}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    COMMENT "Running cargo"
    USES_TERMINAL VERBATIM)

  add_library(hostline_${crate}_archive STATIC IMPORTED)
  set_target_properties(hostline_${crate}_archive PROPERTIES
    IMPORTED_LOCATION "${archive}" HOSTLINE_GENERATED "${generated}")
  target_link_libraries(hostline_${crate}_archive INTERFACE ${rust_system_libraries})
endfunction()

# Compiles a crate's generated sources into `target`, and links the crate.
function(hostline_link_crate target crate)
  get_target_property(generated hostline_${crate}_archive HOSTLINE_GENERATED)
  target_sources(${target} PRIVATE ${generated})
  # The warnings that a parent project asks for are not meant for generated code.
  set_source_files_properties(${generated} PROPERTIES COMPILE_OPTIONS -w)
  add_dependencies(${target} hostline_${crate}_cargo)
  target_link_libraries(${target} PRIVATE "$<BUILD_INTERFACE:hostline_${crate}_archive>")
  target_compile_features(${target} PUBLIC cxx_std_17)
  target_include_directories(${target} PUBLIC
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/include>"
    "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>")
endfunction()
