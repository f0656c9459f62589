"""The Ray actors that drive the state machines."""
