name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-15, python: "3.11" }
          - { os: macos-26, python: "3.14" }
          - { os: ubuntu-24.04, python: "3.12" }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Require Metal, and check each kernel on it
        if: runner.os == 'macOS'
        run: |
          scripts/run doctor
          .venv/bin/python -c 'from mlxgpt.machine import backend; assert backend() == "metal"'
          echo MLXGPT_REQUIRE_METAL=1 >>"$GITHUB_ENV"

      - name: Lint and test
        run: .ci/run

      - name: Check the installed package
        run: scripts/check-release

      - name: Benchmark
        if: runner.os == 'macOS' && !cancelled()
        shell: bash
        run: scripts/run bench --quick --json 2>&1 >bench.json | tee bench.log

      - uses: actions/upload-artifact@v5
        if: runner.os == 'macOS' && !cancelled()
        with:
          name: bench-${{ matrix.os }}
          path: |
            bench.json
            bench.log
