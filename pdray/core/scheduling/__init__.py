"""Which tokens run in each step."""
