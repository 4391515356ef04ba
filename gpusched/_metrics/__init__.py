"""In a trial: reads a metric from its output and from what it logs."""
