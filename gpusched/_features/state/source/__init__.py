"""Reads the source of the functions that trials run, to learn how they use each variable."""
