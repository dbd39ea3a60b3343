"""Decides which requests run next, in which slots, on which pages and at what depth. It imports no JAX."""
