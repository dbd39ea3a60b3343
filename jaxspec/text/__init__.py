"""Converts between text and tokens: tokenizers, chat templates and stop strings. This package does not use JAX."""
