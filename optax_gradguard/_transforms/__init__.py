"""The gradient transformations. They run on the device and import only `_core`."""
