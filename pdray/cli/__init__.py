"""The `pdray` command."""
