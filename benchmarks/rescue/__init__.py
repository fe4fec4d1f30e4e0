"""Which protection saves the most runs: small real models, trained through injected faults."""
