"""How often `diagnose` names the bug in a real training run, and how often it cries wolf."""
