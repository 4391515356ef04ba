"""The gpusched command."""
