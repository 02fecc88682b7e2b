name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
      - name: Give Windows the OpenGL that napari needs
        if: runner.os == 'Windows'
        uses: pyvista/setup-headless-display-action@v4
      - run: python3 run.py test
      - if: runner.os == 'Linux'
        run: python3 run.py lint
