"""Python imports this at its start, in each process that has this folder on its path."""

import os

if "HOSTLINE_STANDIN" in os.environ:
    import standin_frameworks

    standin_frameworks.install()
