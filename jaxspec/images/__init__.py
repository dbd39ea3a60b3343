"""Turns the images of a prompt into pixels and tokens, on the caller's thread. `models/vision.py` embeds them."""
