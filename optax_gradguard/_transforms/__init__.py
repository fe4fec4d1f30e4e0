"""The gradient transformations. They run on the device, and import no host code."""
