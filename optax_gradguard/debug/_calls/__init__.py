"""One call of a function of the user, as a function of a flat list of arrays."""
