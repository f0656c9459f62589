"""A node's state machine."""
