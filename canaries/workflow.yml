# Copy to .github/workflows/. To gate on a release of your own, put its lock file in canaries/ and
# add its name, less .json, to the matrix: model.lock, for example. A private repository needs the
# secret HF_TOKEN.
name: canaries

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  canary:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        canary:
          - siglip-base-patch16-224
          - siglip2-base-patch16-224
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: "*.lock"
      - name: Install without torch, which is all that a release's ONNX graphs need
        run: pip install --no-deps --no-compile --requirement runtime.lock .
      - name: Add torch for a checkpoint that has no ONNX graphs
        if: ${{ !endsWith(matrix.canary, '.lock') }}
        run: pip install --no-compile --constraint requirements.lock .
      - name: Cold-load the model and check its answers
        run: >-
          siglip-pack canary "canaries/$CANARY.json"
          --json reports/canary.json --junit reports/canary.xml
        env:
          CANARY: ${{ matrix.canary }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.canary }}
          path: reports/
