"""Gives way to `patches.enable_in_children`."""

from gpusched._worker.patches import enable_in_children

watch_in_children = enable_in_children
