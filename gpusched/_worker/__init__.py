"""All that runs in a trial's process, or in the processes that fork it."""
