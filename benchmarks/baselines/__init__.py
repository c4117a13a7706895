"""Implementations that the benchmarks compare the package with."""
