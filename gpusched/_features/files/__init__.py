"""Files that several trials write: each trial gets its own version of a path that clashes."""
