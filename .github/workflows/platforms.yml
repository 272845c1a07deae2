# What .ci/run cannot reach: other systems and processors, Apple's compiler and the real Metal.
name: Platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  install:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install build setuptools
      - run: python tools/check_packages.py

  conformance:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        backend: [cpu]
        include:
          - { system: macos-15, backend: metal }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ./core ./conformance ./plugins/backend-${{ matrix.backend }}
      - run: loomgrad devices
      - run: loomgrad conformance --device ${{ matrix.backend }} --report report.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.system }}-${{ matrix.backend }}
          path: report.json
