"""What device and host code both need: paths, patterns, rows, states, the manifest and checks."""
