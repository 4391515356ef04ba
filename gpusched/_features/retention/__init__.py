"""--keep-checkpoints."""
