"""Runs trials on a pool; one scope owns each attempt from launch to reaping."""
