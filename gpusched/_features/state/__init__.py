"""Gives a script's variables the values that plain Python would, although trials overlap."""
