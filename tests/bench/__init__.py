"""Benchmarks on real models. `make bench` runs them."""
