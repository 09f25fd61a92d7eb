# make demo   builds the wheel, and runs the README's example, guided decoding and a table on disk;
#             DEMO_FLAGS=--random-weights downloads no model
# make test   runs every linter, type check and test, on the installed wheel;
#             test-python, test-rust and test-cpp are its parts
# make lint   runs the linters and type checks alone; `make format` applies what they can fix
# make dev    builds into python/ for one GPU architecture, after which `pytest` works;
#             OPT=1 optimises
# make docs   builds the site in build/site, and fails on a broken link
# make api    records the public API in tests/public_api.txt, and writes docs/reference
#
# make wheels         builds in dist/ an sdist, and from it a manylinux wheel for each of PYTHONS
#                     and MACHINES; it needs micromamba, with which it installs its compilers
# make test-installs  tests those, the installs from source, and the frameworks' oldest and newest
#                     versions, in clean environments (slow)
# make gpu-kit        gathers in build/kit what tools/check_on_gpu.py needs on a machine that has
#                     a GPU, Python 3.12 and the frameworks, and no network
#
# Tools are installed in .venv. With VENV=dir, lint and dev use that environment as it is.

PYTHON ?= python3
# Oldest first. The wheel for 3.12 serves every later Python that has a GIL.
PYTHONS ?= 3.10 3.11 3.12
MACHINES ?= x86_64 aarch64
KIT_PYTHON ?= python3.12
WORKERS ?= 2
ifdef VENV
  BUILD_VENV := $(VENV)
else
  VENV := $(CURDIR)/.venv
  # nvcc has an environment of its own, as torch would replace its headers.
  BUILD_VENV := $(VENV)/build
  BUILD_TOOLS := $(BUILD_VENV)/installed
  TEST_TOOLS := $(VENV)/installed
endif

export PATH := $(VENV)/bin:$(BUILD_VENV)/bin:$(PATH):$(HOME)/.cargo/bin
# Without bytecode, each process that a test starts would compile torch and JAX again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := UV_SYSTEM_CERTS=1 $(VENV)/bin/uv pip install --quiet
# Every development build sees the same settings, so that none undoes another's work.
DEV_ENV = CUDACXX=$$($(BUILD_VENV)/bin/python tools/find_nvcc.py) \
  HOSTLINE_CUDA_ARCHITECTURES=$${HOSTLINE_CUDA_ARCHITECTURES:-90} \
  PYO3_PYTHON=$(BUILD_VENV)/bin/python PYO3_BUILD_EXTENSION_MODULE=1
DEV_DIR := build/$(if $(OPT),optimised,dev)
CXX_FILES = $(shell find $(wildcard benchmarks cpp examples rust tests) -regex '.*\.\(cpp\|hpp\|h\|cu\|cuh\)')
STUB := python/hostline/_core.pyi

need = @$(1) >/dev/null 2>&1 || { echo "$(strip $(2))" >&2; exit 1; }
make_build_venv = $(1) -m venv --without-pip $(2) && $(INSTALL) --python $(2) --group build && \
  $(2)/bin/python -c 'import build; print(*build.ProjectBuilder(".").build_system_requires, sep="\n")' \
  | $(INSTALL) --python $(2) -r -
show = printf '\n== examples/%s\n' '$(strip $(1))' && $(VENV)/bin/python examples/$(1)
build_wheel = rm -rf build/wheel && $(1)/bin/python -m build --wheel --no-isolation --outdir build/wheel

.PHONY: demo test lint format docs dev env api install standin compilers
.PHONY: wheel wheels test-installs gpu-kit
.PHONY: test-side-by-side test-python test-rust test-cpp lint-sources lint-rust

demo:
	@echo "Building hostline and installing torch. That takes some minutes; see build/demo.log."
	@mkdir -p build
	@{ $(MAKE) install && $(INSTALL) --python $(VENV) --group demo --group compiling; } >build/demo.log 2>&1 || \
	  { tail -n 40 build/demo.log >&2; exit 1; }
	@$(call show,layer_on_host.py)
	@$(call show,guided_decoding.py --repeats 1 $(DEMO_FLAGS))
	@$(call show,disk_embeddings.py --repeats 1 $(DEMO_FLAGS))

# With no number after it, -j starts no job server, so cargo and ninja each use every core.
test:
	@$(MAKE) --no-print-directory -j --output-sync=line test-side-by-side

# Downloads run beside compilers, and the native tests beside pytest, to which they give way.
test-side-by-side: lint-sources docs test-python test-cpp
ifeq ($(MAKECMDGOALS),test-side-by-side)
  # These three share cargo's folder.
  test-rust: lint-rust
  test-cpp: test-rust
  NICE := nice -n 5
endif

# The other builds compile the kernels for sm_90, so this one tries the oldest GPU, whose PTX
# runs on all.
test-python: export HOSTLINE_CUDA_ARCHITECTURES ?= 75
test-python: install standin $(TEST_TOOLS)
	$(VENV)/bin/python -m pytest -o pythonpath=tests -n $(WORKERS) --dist worksteal --durations 20 \
	  --list-affected=build/affected.txt
	@# CUDA lets a free or an unmapping wait or not, so the tests that met one run both ways.
	test ! -s build/affected.txt || STANDIN_FREE_WAITS=0 STANDIN_MAPPING_WAITS=0 \
	  $(VENV)/bin/python -m pytest -o pythonpath=tests -n $(WORKERS) @build/affected.txt

test-rust: standin
	$(DEV_ENV) LD_LIBRARY_PATH=$(CURDIR)/build/standin $(NICE) cargo test --workspace --exclude hostline-python

test-cpp: standin $(TEST_TOOLS)
	$(DEV_ENV) $(NICE) $(VENV)/bin/python -m pytest --confcutdir=tests/cpp tests/cpp/check_consumers.py

# The abi3 wheel needs Python 3.12 to build it. PYENV_VERSION lets pyenv's shim find that one.
KIT_VENV = $(if $(filter 3.12.%,$(shell $(BUILD_VENV)/bin/python -V)),$(BUILD_VENV),$(CURDIR)/build/kit-tools)
KIT_INSTALL = $(INSTALL) --python $(KIT_VENV) --target build/kit
gpu-kit: compilers $(BUILD_TOOLS)
	@test $(KIT_VENV) = $(BUILD_VENV) || { $(call make_build_venv,PYENV_VERSION=3.12 $(KIT_PYTHON),$(KIT_VENV)); }
	rm -rf build/kit
	$(call build_wheel,$(KIT_VENV))
	$(KIT_INSTALL) --group test jsonschema
	$(KIT_INSTALL) --no-deps --group kit build/wheel/*-cp312-abi3-*.whl
	rm -rf build/kit/bin build/kit/cuda/bench/cu12
	@test $$(du -sm build/kit | cut -f1) -le 50 || { echo "build/kit is over 50 MiB" >&2; exit 1; }

api: dev
	PYTHONPATH=python $(VENV)/bin/python tests/public_api.py
	$(VENV)/bin/python tools/write_reference.py

wheels: $(BUILD_TOOLS)
	$(INSTALL) --python $(BUILD_VENV) --group release
	$(BUILD_VENV)/bin/python tools/build_wheels.py --pythons $(PYTHONS) --machines $(MACHINES)

test-installs: wheels standin $(TEST_TOOLS)
	PYTHONS="$(PYTHONS)" $(VENV)/bin/python -m pytest --noconftest -o pythonpath=tools \
	  tests/installs/check_installs.py

.PHONY: fuzz-copies test-neon
SECONDS ?= 600
fuzz-copies: compilers
	HOSTLINE_FUZZ_SECONDS=$(SECONDS) cargo test -p hostline-layout --lib ::fuzz -- --nocapture

ARM := aarch64-unknown-linux-gnu
# qemu-user aborts when the child of a fork starts a thread, so that test is skipped.
test-neon: compilers
	$(call need,qemu-aarch64 --version,qemu-aarch64 is missing: install Debian's qemu-user)
	$(call need,aarch64-linux-gnu-gcc --version,a linker for Arm is missing: install Debian's gcc-aarch64-linux-gnu)
	$(call need,ls "$$(rustc --print target-libdir --target $(ARM))",Rust's library for Arm is missing: run 'rustup target add $(ARM)')
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER='qemu-aarch64 -L /usr/aarch64-linux-gnu' \
	  cargo test --target $(ARM) -p hostline-layout --lib cpu:: -- --skip forked

lint: lint-sources lint-rust

lint-sources: compilers $(TEST_TOOLS)
	$(call need,cargo fmt --version,rustfmt is missing: run 'rustup component add rustfmt')
	cargo fmt --all --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/mypy
	$(VENV)/bin/python tools/check_module_order.py
	$(VENV)/bin/python tools/check_module_order.py rust/python/src

lint-rust: compilers $(BUILD_TOOLS)
	$(call need,cargo clippy --version,clippy is missing: run 'rustup component add clippy')
	$(DEV_ENV) $(NICE) cargo clippy --workspace --all-targets -- -D warnings

docs: $(TEST_TOOLS)
	$(VENV)/bin/python tools/write_reference.py --check
	NO_MKDOCS_2_WARNING=1 $(VENV)/bin/mkdocs build

format: $(TEST_TOOLS)
	cargo fmt --all
	@$(VENV)/bin/clang-format -i $(CXX_FILES)
	$(VENV)/bin/ruff format
	$(VENV)/bin/ruff check --fix

dev: compilers $(BUILD_TOOLS) $(TEST_TOOLS) $(DEV_DIR)/build.ninja standin
	@$(DEV_ENV) $(BUILD_VENV)/bin/cmake --build $(DEV_DIR)
	@CMAKE_INSTALL_ALWAYS=1 $(BUILD_VENV)/bin/cmake --install $(DEV_DIR) --prefix $(CURDIR)/python >/dev/null
	@PYTHONPATH=$$($(BUILD_VENV)/bin/python -c 'import nanobind; print(nanobind.__path__[0])')/.. \
	  $(VENV)/bin/python tools/write_stub.py $(STUB)

# `eval "$(make -s env)"` lets a cargo command of your own share the work of `make dev`.
env:
	@echo export $(DEV_ENV) 'PATH=$(VENV)/bin:$(BUILD_VENV)/bin:$$PATH'

wheel: compilers $(BUILD_TOOLS)
	$(call build_wheel,$(BUILD_VENV))

install: wheel
	$(INSTALL) --python $(VENV) --reinstall-package hostline build/wheel/*.whl

standin: compilers $(BUILD_TOOLS) build/standin/build.ninja
	@$(BUILD_VENV)/bin/cmake --build build/standin

compilers:
	$(call need,cargo --version,cargo is missing: install Rust 1.94 or later from https://rustup.rs)
	$(call need,$(CXX) --version,$(CXX) is missing: install a C++ compiler such as Debian's g++)

CONFIGURE = $(BUILD_VENV)/bin/cmake -G Ninja -B $(@D) --log-level=WARNING \
  -DPython_EXECUTABLE=$(BUILD_VENV)/bin/python \
  -DCMAKE_CXX_COMPILER_LAUNCHER=$(shell command -v ccache)

$(DEV_DIR)/build.ninja: | compilers $(BUILD_TOOLS)
	$(CONFIGURE) -DHOSTLINE_PYTHON=ON -DHOSTLINE_CARGO_TARGET_DIR=$(CURDIR)/target \
	  -DCMAKE_BUILD_TYPE=$(if $(OPT),Release,None) -DHOSTLINE_CARGO_PROFILE=$(if $(OPT),optimised,dev)

build/standin/build.ninja: | compilers $(BUILD_TOOLS)
	$(CONFIGURE) -S tests/standin

$(VENV)/bin/uv:
	$(call need,$(PYTHON) -c 'import ensurepip; import sys; assert sys.version_info[1] >= 10', \
	  Python 3.10 or later is missing: install it with its venv module or set PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv

$(BUILD_TOOLS): pyproject.toml | $(VENV)/bin/uv
	$(call make_build_venv,$(VENV)/bin/python,$(BUILD_VENV))
	touch $@

$(TEST_TOOLS): pyproject.toml | $(VENV)/bin/uv
	$(INSTALL) --python $(VENV) -r pyproject.toml --group docs --group lint --group test --group frameworks
	touch $@
