"""--detach."""
