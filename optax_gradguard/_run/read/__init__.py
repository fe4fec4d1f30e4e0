"""Second step: reading the arrays of each state, once, into the model of a run."""
