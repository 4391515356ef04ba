"""Several machines at work on one study."""
