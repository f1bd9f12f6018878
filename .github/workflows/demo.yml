name: Demo

on:
  workflow_dispatch:
  schedule:
    # Weekly, to catch a dependency's new release.
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  demo:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make demo
