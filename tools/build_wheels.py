"""Builds an sdist in dist/, and from it a manylinux_2_28 wheel for each Python and machine.

`make wheels` runs this. wheel_tools.py installs the compilers and the Pythons.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from build import ProjectBuilder
from wheel_tools import COMPILERS, FOLDER, ROOT, compiler, python_folder, rust_and_nvcc

DIST = ROOT / "dist"
# All wheels are built from this one folder, so that cargo compiles the runtime once for a machine.
SOURCE = FOLDER / "source"


def run(*command: str | Path, env: dict[str, str] | None = None) -> None:
    subprocess.run(command, cwd=ROOT, env=os.environ | (env or {}), check=True)


def tool(*arguments: str | Path) -> None:
    run(sys.executable, "-m", *arguments)


def build_and_unpack_sdist() -> None:
    tool("build", "--sdist", "--no-isolation", "--skip-dependency-check", "--outdir", DIST)
    (sdist,) = DIST.glob("*.tar.gz")
    shutil.rmtree(SOURCE, ignore_errors=True)
    SOURCE.mkdir(parents=True)
    # An sdist's files all have one fixed date. Without --touch, cargo would take changed sources
    # for the ones that it compiled last time.
    run("tar", "--extract", "--touch", "--strip-components=1", "-f", sdist, "-C", SOURCE)


def builder(version: str) -> Path:
    """Returns a Python of this version that runs here and has the build's requirements."""
    python = python_folder(version) / "bin/python"
    # The wheels take nvcc from conda-forge.
    needs = [need for need in ProjectBuilder(ROOT).build_system_requires if "nvidia" not in need]
    tool("pip", "--python", python, "install", "--quiet", "build", *needs)
    return python


def build_wheel(version: str, machine: str, folder: Path) -> None:
    """Builds a wheel that is not audited yet into `folder`."""
    target = f"{machine}-unknown-linux-gnu"
    key = target.replace("-", "_")
    definitions = {
        "CMAKE_CXX_COMPILER": compiler(machine, "g++"),
        "Python_INCLUDE_DIR": python_folder(version, machine) / f"include/python{version}",
        "HOSTLINE_CARGO": rust_and_nvcc() / "cargo",
        "HOSTLINE_CARGO_TARGET": target,
        "HOSTLINE_CARGO_TARGET_DIR": FOLDER / "cargo",
    }
    env = {
        "RUSTC": str(rust_and_nvcc() / "rustc"),
        "CUDACXX": str(rust_and_nvcc() / "nvcc"),
        "NVCC_CCBIN": str(compiler("x86_64", "g++")),
        f"CC_{key}": str(compiler(machine, "gcc")),
        f"CXX_{key}": str(compiler(machine, "g++")),
        f"AR_{key}": str(compiler(machine, "ar")),
    }
    if machine == "aarch64":
        env |= {
            # Code from GCC 14 needs a newer libstdc++ than manylinux_2_28 promises.
            "LDFLAGS": "-static-libstdc++",
            "PYO3_CROSS_PYTHON_VERSION": version,
            "SETUPTOOLS_EXT_SUFFIX": f".cpython-{version.replace('.', '')}-aarch64-linux-gnu.so",
            "_PYTHON_HOST_PLATFORM": "linux-aarch64",
        }
    settings = [f"-Ccmake.define.{name}={value}" for name, value in definitions.items()]
    build = ["-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check", *settings]
    run(builder(version), *build, "--outdir", folder, SOURCE, env=env)


def remove_compiler_paths(wheel: Path) -> None:
    """conda-forge's compilers add their own folder to the search path of all that they link."""
    tool("wheel", "unpack", "--dest", wheel.parent, wheel)
    (package,) = wheel.parent.glob("*/hostline")
    run("patchelf", "--remove-rpath", package / "lib/libhostline.so")
    run("patchelf", "--set-rpath", "$ORIGIN/lib", *package.glob("_core.*.so"))
    tool("wheel", "pack", "--dest-dir", wheel.parent, package.parent)


def audit_into_dist(wheel: Path, machine: str) -> None:
    """Moves the wheel to dist/ as manylinux_2_28, and fails if it needs anything newer."""
    # auditwheel can be told to hold a wheel to a tag only for the machine that it runs on.
    tool("auditwheel", "repair", "--wheel-dir", wheel.parent / "audited", wheel)
    (audited,) = wheel.parent.glob("audited/*.whl")
    if min(map(int, re.findall(r"manylinux_2_(\d+)", audited.name))) > 28:
        raise SystemExit(f"{audited.name} needs newer libraries than manylinux_2_28 has")
    tool("wheel", "tags", "--remove", f"--platform-tag=manylinux_2_28_{machine}", audited)
    (tagged,) = wheel.parent.glob("audited/*.whl")
    shutil.move(tagged, DIST)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pythons", nargs="+", required=True, help="such as 3.12 or 3.14t")
    parser.add_argument("--machines", nargs="+", required=True, choices=COMPILERS)
    arguments = parser.parse_args()
    # If micromamba is missing, this says so before anything is deleted.
    rust_and_nvcc()
    shutil.rmtree(DIST, ignore_errors=True)
    build_and_unpack_sdist()
    for machine in arguments.machines:
        for version in arguments.pythons:
            with tempfile.TemporaryDirectory() as scratch:
                build_wheel(version, machine, Path(scratch))
                (wheel,) = Path(scratch).glob("*.whl")
                remove_compiler_paths(wheel)
                audit_into_dist(wheel, machine)
    for wheel in DIST.glob("*-abi3-*.whl"):
        tool("abi3audit", "--strict", "--summary", wheel)


if __name__ == "__main__":
    main()
