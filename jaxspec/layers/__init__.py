"""The building blocks of models, as Flax modules. Each wraps the arrays that it finds under its name in `weights`.

With several devices, a module finds arrays that are smaller than its config says. It then combines its partial results
with those of the other devices, so that all devices hold the same hidden states between layers.
"""
