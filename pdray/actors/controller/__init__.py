"""Runs the controller's state machine against real nodes."""
