"""Slurm: the job script, its commands, and the process that stands between it and a node."""
