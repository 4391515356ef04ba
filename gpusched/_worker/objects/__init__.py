"""The one walk over the objects that the user's code can reach."""
