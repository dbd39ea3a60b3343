"""The transformer, as Flax modules over plain dictionaries of weights."""
