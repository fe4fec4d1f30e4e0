"""The one model of a run, whether it was read from states or from a log."""
