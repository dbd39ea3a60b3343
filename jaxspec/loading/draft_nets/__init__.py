"""Reads and writes draft networks in the layouts that their publishers use."""
