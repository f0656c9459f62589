"""Which pages hold which tokens."""
