"""Trains an EAGLE-3 or DFlash draft network on a target's own answers."""
