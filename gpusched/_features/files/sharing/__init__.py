"""Keeps trials that write one path from mixing up their files, with no option given."""
