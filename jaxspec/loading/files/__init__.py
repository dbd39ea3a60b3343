"""Finds, downloads and reads the files of a published checkpoint."""
