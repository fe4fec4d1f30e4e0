"""The search for the operation that made a NaN."""
