"""Pure, jit-safe building blocks. Nothing here imports the rest of the package."""
