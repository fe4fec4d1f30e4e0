"""See, save and explain gradients in an optax chain."""

__version__ = "0.1.0"
