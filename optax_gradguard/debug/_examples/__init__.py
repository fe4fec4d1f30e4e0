"""Which examples spoil a batch."""
