"""The handle through which programs use an engine."""
