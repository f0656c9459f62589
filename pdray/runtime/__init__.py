"""Ray's plumbing, for clients and actors alike."""
