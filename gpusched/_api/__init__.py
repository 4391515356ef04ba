"""Wires the layers into a run."""
