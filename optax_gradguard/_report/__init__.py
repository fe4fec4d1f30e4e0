"""Reading states and gradients on the host. Imports only `_core`."""
