"""One-sided writes between processes."""
