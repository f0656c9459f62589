"""Puts pdray under RL frameworks. Each is imported only by its own subpackage."""
