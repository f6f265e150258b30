"""Times our ops and their peers on one GPU: `python -m tests.benchmarks`."""
