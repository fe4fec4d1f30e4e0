"""What is known about a run, on the host: reports, histories, and the states they come from."""
