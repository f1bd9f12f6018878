"""The paper's experiments, on any model and data. Run `python -m benchmarks.paper --help`."""
