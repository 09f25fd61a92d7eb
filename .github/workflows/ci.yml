name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  # These runners have no GPU, so the CUDA path runs on the stand-in driver.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup toolchain install stable --profile default && rustup default stable
      - run: make test

  # The wheels are kept with the run. Nothing is published.
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        machine: [x86_64, aarch64]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheels MACHINES=${{ matrix.machine }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.machine }}
          path: dist
          if-no-files-found: error
