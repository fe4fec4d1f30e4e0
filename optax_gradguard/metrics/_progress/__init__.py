"""One interface for progress bars: in a terminal, in a log, or nowhere."""
