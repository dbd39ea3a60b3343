"""Benchmarks. They use random weights and synthetic acceptance, and say so in every row."""
