"""Measures braze beside eager and Inductor. Run `python -m benchmarks --help`."""
