# The CMake package in hostline's wheel. Its target hostline::hostline is the library that
# `import hostline` loads, for Python extensions to link.
if(TARGET hostline::hostline)
  return()
endif()

get_filename_component(_hostline_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
add_library(hostline::hostline SHARED IMPORTED)
set_target_properties(hostline::hostline PROPERTIES
  IMPORTED_LOCATION "${_hostline_root}/lib/libhostline.so"
  IMPORTED_SONAME libhostline.so
  INTERFACE_INCLUDE_DIRECTORIES "${_hostline_root}/include"
  INTERFACE_COMPILE_FEATURES cxx_std_17)
unset(_hostline_root)

# Once Python has imported hostline, the library is loaded and needs no search. These paths find it
# for an extension that is imported first, from up to two packages deep in the same site-packages.
set_property(TARGET hostline::hostline PROPERTY INTERFACE_LINK_LIBRARIES
  "-Wl,-rpath,'$ORIGIN/hostline/lib:$ORIGIN/../hostline/lib:$ORIGIN/../../hostline/lib'")
