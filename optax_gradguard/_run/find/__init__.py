"""First step: finding our states in a tree, and bringing their arrays to the host."""
