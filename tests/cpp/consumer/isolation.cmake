# Fails the configuration if hostline, as a subproject, changes its parent.

macro(describe_surroundings result)
  set(${result})
  foreach(name CMAKE_BUILD_TYPE CMAKE_CXX_FLAGS CMAKE_CXX_STANDARD CMAKE_EXE_LINKER_FLAGS
      CMAKE_POSITION_INDEPENDENT_CODE CMAKE_PROJECT_VERSION CMAKE_INSTALL_LIBDIR
      CMAKE_CUDA_COMPILER BUILD_SHARED_LIBS BUILD_TESTING Python_EXECUTABLE)
    list(APPEND ${result} "${name}=${${name}}")
  endforeach()
endmacro()

macro(note_surroundings)
  describe_surroundings(before)
endmacro()

function(expect what found wanted)
  if(NOT found STREQUAL wanted)
    message(FATAL_ERROR "hostline leaks ${what}: [${found}] in place of [${wanted}]")
  endif()
endfunction()

function(check_surroundings source_dir)
  describe_surroundings(after)
  expect(variables "${after}" "${before}")
  get_directory_property(targets DIRECTORY "${source_dir}" BUILDSYSTEM_TARGETS)
  expect(targets "${targets}" "hostline_bridge_cargo;hostline")
  foreach(property TESTS SUBDIRECTORIES)
    get_directory_property(found DIRECTORY "${source_dir}" ${property})
    expect(${property} "${found}" "")
  endforeach()
  foreach(property COMPILE_OPTIONS COMPILE_DEFINITIONS)
    get_property(found TARGET hostline PROPERTY INTERFACE_${property})
    expect(${property} "${found}" "")
  endforeach()
endfunction()
