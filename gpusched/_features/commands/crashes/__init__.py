"""Finds the programs whose failure a shell has passed over, as behind `| tee`."""
