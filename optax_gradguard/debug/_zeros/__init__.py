"""Where a gradient dies."""
