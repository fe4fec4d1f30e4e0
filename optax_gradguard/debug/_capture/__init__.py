"""Saving the arguments of a step that failed, and loading them again."""
