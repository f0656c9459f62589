"""Decisions, each a small value that is tested as a table."""
