"""Benchmarks, with peers measured in the same sitting."""
