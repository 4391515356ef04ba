"""What a trial can be, other than a function of the user's."""
