"""Runs a node's state machine on real devices."""
