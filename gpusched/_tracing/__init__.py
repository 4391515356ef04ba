"""Sees, and redirects, the system calls with which a process uses files."""
