"""Brings new weights to a node's ranks."""
