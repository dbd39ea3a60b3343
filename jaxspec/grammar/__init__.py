"""Compiles schemas, regexes and choices into tables that the jitted step reads. It needs NumPy, and no JAX.

An expression becomes an automaton over bytes (`nfa.py`), which is made deterministic (`dfa.py`), and then reads whole
tokens (`token_classes.py`). `compiler.py` joins these stages.
"""
