"""Compiles schemas, regexes and choices into tables that the jitted step reads. It needs NumPy, and no JAX."""
