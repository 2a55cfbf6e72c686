name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          # The last is the default. scripts/pythons runs jit's tests on the other.
          python-version: |
            3.15
            3.11
      - name: Install PyTorch for the CPU, since the usual build brings gigabytes of CUDA
        run: |
          python -m venv .venv
          pipx run uv pip install --torch-backend cpu torch==2.13.0
      - run: bash .ci/run
