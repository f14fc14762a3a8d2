name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1" # a new JAX can break the library without any commit

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      matrix:
        # The extras pin one JAX for Python 3.11 and another for later ones.
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default. The newest JAX may need the first.
          python-version: |
            3.x
            ${{ matrix.python }}
      - run: bash .ci/run
