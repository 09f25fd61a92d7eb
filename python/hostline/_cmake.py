"""Where C++ extensions find hostline."""

import os

from hostline import _core


def get_cmake_dir() -> str:
    """Returns the folder of hostline's CMake package, for `-Dhostline_DIR=`.

    After `find_package(hostline)`, an extension that links `hostline::hostline` shares this
    process's devices, streams, failures, traces and exit. scikit-build-core finds the folder by
    itself. The extension works only with the release of hostline that it was built with.
    """
    # In an editable install, the compiled files lie apart from the Python ones.
    return os.path.join(os.path.dirname(_core.__file__), "lib", "cmake", "hostline")
