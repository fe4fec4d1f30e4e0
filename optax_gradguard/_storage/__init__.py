"""Logs and checkpoints: their format, and reading and appending."""
