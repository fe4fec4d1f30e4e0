"""The bookkeeping of rewinds and gaps."""
