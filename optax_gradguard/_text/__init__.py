"""Turning values into text. Nothing here knows about gradients."""
