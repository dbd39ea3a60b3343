"""Trains an EAGLE-3 or DFlash head on a target's own answers."""
