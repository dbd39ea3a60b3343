"""The benchmarks. They use random weights and synthetic acceptance, and label their results accordingly."""
