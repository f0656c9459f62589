"""Starts engines."""
