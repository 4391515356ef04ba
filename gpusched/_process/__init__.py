"""The scheduler's side of starting and ending process trees."""
