# The only place where Apple's compiler and the real Metal framework meet the Metal backend.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  conformance:
    runs-on: macos-15
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        device: [METAL, CPU]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ./core ./conformance ./plugins/backend-cpu ./plugins/backend-metal
      - run: loomgrad devices
      - run: loomgrad conformance --device ${{ matrix.device }} --report report.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.device }}
          path: report.json
