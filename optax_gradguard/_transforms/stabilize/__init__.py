"""`stabilize` and its parts: the limit, the moments, the watch on the loss, and the rollback."""
