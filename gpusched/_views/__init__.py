"""What people see, drawn from the event log alone."""
