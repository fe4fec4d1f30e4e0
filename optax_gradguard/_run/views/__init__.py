"""Last step: what users and loggers are given of the model."""
