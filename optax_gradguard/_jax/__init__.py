"""All that depends on the version of JAX or on the backend."""
