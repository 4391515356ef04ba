"""Keeps trials that ran different versions of the code from being ranked together."""
