"""Generators of synthetic cohorts, for the demo, the tests and the benchmarks."""
