"""From a run to what went wrong in it."""
