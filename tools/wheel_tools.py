"""Installs from conda-forge, into build/wheels, the tools that the release wheels are built with.

They run on an x86-64 Linux machine, and compile for glibc 2.28 whatever glibc that machine has.
"""

import platform
import shlex
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build/wheels"

# Rust is the oldest version that hostline allows. nvcc 12.9 is the newest whose code runs on
# CUDA 12 drivers.
RUST_AND_NVCC = [
    "rust=1.94",
    "rust-std-aarch64-unknown-linux-gnu=1.94",
    "cuda-nvcc-tools=12.9",
    "cuda-nvcc-dev_linux-64=12.9",
    "cuda-cudart-dev_linux-64=12.9",
]
COMPILERS = {
    "x86_64": ["gxx_linux-64=8", "sysroot_linux-64=2.28"],
    "aarch64": ["gxx_linux-aarch64=14", "sysroot_linux-aarch64=2.28"],
}
CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


def environment(name: str, packages: list[str], machine: str = "x86_64") -> Path:
    """Returns the folder of an environment with these packages, and installs it if need be."""
    folder = FOLDER / name
    record, wanted = folder / "packages.txt", "\n".join(packages)
    if record.exists() and record.read_text() == wanted:
        return folder
    if platform.machine() != "x86_64":
        raise SystemExit("the release wheels are built on x86-64; 'make wheel' builds one for here")
    if not shutil.which("micromamba"):
        raise SystemExit(
            "micromamba is missing: install that one program and put it on PATH. "
            "It fetches the compilers and Pythons for the wheels from conda-forge"
        )
    print(f"Installing {' '.join(packages)} for {machine}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    options = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    options += [f"--platform={CONDA_PLATFORMS[machine]}", f"--prefix={folder}"]
    subprocess.run(["micromamba", "create", *options, *packages], check=True)
    record.write_text(wanted)
    return folder


def rust_and_nvcc() -> Path:
    """Returns the folder that holds cargo, rustc and nvcc."""
    return environment("rust-and-nvcc", RUST_AND_NVCC) / "bin"


def compiler(machine: str, program: str) -> Path:
    """Returns the path of `program`, such as gcc or g++, that compiles for `machine`."""
    folder = environment(f"compilers-{machine}", COMPILERS[machine])
    return folder / f"bin/{machine}-conda-linux-gnu-{program}"


def python_folder(version: str, machine: str = "x86_64") -> Path:
    """Returns the folder of a Python. `version` is such as "3.12", or "3.14t" for no GIL."""
    package = "python-freethreading" if version.endswith("t") else "python"
    packages = [f"{package}={version.removesuffix('t')}"]
    return environment(f"python{version}-{machine}", packages, machine)


def emulated_python(version: str) -> Path:
    """Returns a script that runs an aarch64 Python, with glibc 2.28, under qemu-user."""
    qemu = environment("qemu", ["qemu-execve-aarch64"]) / "bin/qemu-execve-aarch64"
    sysroot = compiler("aarch64", "gcc").parents[1] / "aarch64-conda-linux-gnu/sysroot"
    python = python_folder(version, "aarch64") / "bin/python"
    script = python.with_name("emulated-python")
    # The sysroot lacks GCC's libraries, which every real system has and this Python brings along.
    libraries = f"LD_LIBRARY_PATH={python.parents[1] / 'lib'}"
    # With -0, sys.executable is this script, so the processes that Python starts are emulated too.
    command = [qemu, "-L", sysroot, "-E", libraries, "-0", script, python]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return script
