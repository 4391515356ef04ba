"""`--metric`: reading a value from what a command prints."""
